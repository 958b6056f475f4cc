#pragma once

#include "optim/early_update.h"
#include "params/weights.h"

namespace aliquot {

/// Under update_in_backward, a weight may change from the moment that its gradient is made. This
/// refuses whatever could then tell the program from one that updates at the step. Its caller
/// locks.
class Handover {
 public:
  using Groups = std::vector<ParameterGroup>;

  /// `current` gives the optimizer's settings as they are now.
  Handover(Weights& weights, const Layout& layout, std::shared_ptr<EarlyUpdate> update,
           std::function<Groups()> current);

  /// Before a gradient is taken. Gives whether it may be applied at once.
  bool hand_over(int parameter);
  /// Whether its gradient is waiting for the step.
  bool is_pending(int parameter) const { return states_[parameter] >= State::kHeld; }
  /// Whether this rank's backward has begun a step that has not ended well.
  bool has_begun() const { return begun_ || spoilt_; }
  /// Says that `what` came in the middle of one.
  [[noreturn]] void refuse(const std::string& what) const;
  /// The step has failed after `end`. It counts as begun until it is abandoned.
  void spoil() { spoilt_ = true; }
  /// Its gradient, which is not pending, has been cleared.
  void forget(int parameter) { states_[parameter] = State::kNone; }

  /// The weights are to be loaded anew, so the step that was begun needs no end.
  void abandon();

  /// At the step, before the ranks meet. Makes `groups` those that backward has used, and gives
  /// what must be raised once the step is over.
  std::optional<std::string> end(Groups& groups);

 private:
  enum class State : uint8_t {
    kNone,
    kStepped,
    /// The step will update it, as it has an edit to be merged first or a NumPy array on it.
    kHeld,
    kGiven,
  };

  const std::string& name(int parameter) const { return layout_.parameters()[parameter].name; }
  bool is_edited(int parameter) const;

  Weights& weights_;
  const Layout& layout_;
  std::shared_ptr<EarlyUpdate> update_;
  std::function<Groups()> current_;
  std::vector<State> states_;
  bool begun_ = false;
  bool spoilt_ = false;
};

}  // namespace aliquot
