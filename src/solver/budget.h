// Divides a rank's byte budget between model state and activations, and says how.
#pragma once

#include "solver/memory.h"
#include "solver/planner.h"

namespace aliquot {

/// One way to place the model's state.
struct StateOption {
  Locations locations;
  /// On the device, with the buffers that go with it.
  Footprint bytes;
  /// What a step may add to `bytes`: gradients that widen if a step has several backward passes,
  /// and more than usual waiting to be summed.
  int64_t reserve = 0;
  /// The part of `bytes` and `reserve` that is the pass's gradients, waiting to be summed.
  int64_t passing = 0;
  int64_t offloaded = 0;
  /// What an accelerator's rank then holds in the host's memory.
  int64_t on_host = 0;
  /// What moving the offloaded state adds to a step.
  double seconds = 0;
};

/// Leaves `seconds` at 0. `step` is for `policy` and one pass. `swapping` says that activations may
/// go to a disk from the device's own memory, and `unfused` that the optimizer is unfused.
StateOption state_option(const Layout& layout, const Policy& policy, int rank,
                         const StepPrediction& step, bool swapping, bool unfused);

/// What a pass did with tiles, if it divided any operator.
struct TilePlan {
  int64_t operators = 0;
  int64_t tile_bytes = 0;
  /// The most that stored tiles take, and how much of that has room beyond the plan's peak.
  int64_t stored = 0;
  int64_t cached = 0;
  /// Where the others wait; kDevice if they are computed again.
  Location tier = Location::kDevice;
};

class Budget {
 public:
  struct Choice {
    ActivationPlan plan = {};
    /// The plan was made for this many bytes of tensors, and a pass may not go beyond `ceiling`.
    int64_t limit = 0;
    int64_t ceiling = 0;
    /// Infinite if it does not fit.
    double seconds = 0;
  };

  /// `other` is what the process holds beside state and tensors. `outputs` is the size of what the
  /// model returns: a loop may keep that through backward and the next forward pass, so a plan with
  /// no headroom for it is the last resort.
  Budget(int64_t bytes, int64_t other, int64_t outputs, Planner& planner)
      : bytes_(bytes), other_(other), outputs_(outputs), planner_(planner) {}

  Choice choose(const StateOption& state) const;
  int64_t predicted_peak(const StateOption& state, const ActivationPlan& plan) const;
  /// The smallest budget that would do, with enough headroom to survive another measurement.
  int64_t smallest(const StateOption& state) const;

  /// A few lines on what was chosen, and why. `nearest` has no state offloaded that could be kept.
  std::string explain(const StateOption& state, const ActivationPlan& plan,
                      const StateOption& nearest, const TilePlan& tiles = {}) const;
  /// Why the budget cannot be met even with `state`, the smallest.
  std::string explain_refusal(const StateOption& state) const;

  /// Headroom for what differs from one pass to the next, such as the holes in malloc's heap, and
  /// for the code that a save or an error pages in.
  static int64_t margin_of(int64_t bytes) { return bytes / 64 + 6 * kMiB; }
  /// A budget that leaves `needed` beside its margin, also when that is measured again.
  static int64_t covering(int64_t needed) {
    return round_up(needed + margin_of(needed) + needed / 128 + 2 * kMiB, kMiB);
  }
  /// The line of an explanation on where the state is.
  static std::string describe_state(const StateOption& state);

 private:
  int64_t headroom(const StateOption& state) const;
  bool has_headroom_for_outputs(const StateOption& state, const ActivationPlan& plan) const;

  int64_t bytes_;
  int64_t other_;
  int64_t outputs_;
  Planner& planner_;
};

}  // namespace aliquot
