#pragma once

#include <span>
#include <utility>

#include "solver/trace.h"

namespace aliquot {

/// Works out the memory and the extra time of a traced pass whose segments have given activation
/// policies. It follows the rules of src/activations, with copies that take no time to finish.
class Simulator {
 public:
  struct Replay {
    int op = 0;
    /// The operator whose backward needs it.
    int wanted_by = 0;
  };

  struct Outcome {
    int64_t peak = 0;
    /// What stays in memory for these operators while later ones run.
    int64_t carried = 0;
    double seconds = 0;
    /// Of the saved bytes: those made again, and those that go to the tier.
    int64_t recomputed = 0;
    int64_t swapped = 0;
    int64_t largest_swapped = 0;
    /// The peak at each operator, from the first that was simulated.
    std::vector<int64_t> forward = {};
    std::vector<int64_t> backward = {};
    /// The operators that run again.
    std::vector<Replay> replayed = {};

    /// The first operator at which `peak` is reached, and whether that is in its backward.
    std::pair<int64_t, bool> peak_moment() const;
  };

  /// `trace` must outlive it. `bandwidth` is the tier's, in bytes a second.
  Simulator(const Trace& trace, double bandwidth);

  /// From the first segment's beginning to `end`. For a part of the trace, it leaves out what the
  /// other parts carry, and must guess whether those that read one of its values will recompute
  /// from it, and so have it kept.
  Outcome run(std::span<const PassSegment> segments, int end, bool readers_keep = true);
  /// The whole pass as it runs with no plan, while other passes hold `held_elsewhere`.
  Outcome run_unplanned(ActivationPolicy policy, int64_t held_elsewhere);

 private:
  struct State {
    /// Saves, and operators that may run again and read it; and its segment, until that ends.
    int holders = 0;
    int saves = 0;
    /// The operator that would make it again, or -1.
    int maker = -1;
    int segment = -1;
    bool claimed = false;
    bool swap = false;
    bool in_tier = false;
    bool held = false;
    /// The value's bytes are part of `extra_`.
    bool counted = false;
  };

  State& state(int value);
  bool is_time_to_cut(int op, int64_t held_elsewhere) const;
  Outcome run_backward(int end);
  void forward(int op, int segment, ActivationPolicy activation_policy);
  void end_segment(int end_of_part, bool readers_keep);
  void claim(int value, int segment, ActivationPolicy activation_policy, bool saving);
  void hold(int value, bool held);
  void forget_maker(int value);
  void release(int value);
  void backward(int op);
  void fetch(int value);
  void replay(int value, int op);
  void drop_far(int op);

  const Trace& trace_;
  double bandwidth_;
  /// By operator: the values that the program frees before it.
  std::vector<std::vector<int>> frees_;
  /// By value: the operators that save it, and the last that reads it.
  std::vector<std::vector<int>> savers_;
  std::vector<int> last_read_;

  std::vector<State> states_;
  std::vector<bool> is_touched_;
  std::vector<int> touched_;
  /// By operator: how many values it would make again.
  std::vector<int> dependents_;
  std::vector<int> born_;
  std::vector<int> fetched_;
  int begin_ = 0;
  int now_ = 0;
  /// Bytes in memory that the program has let go of.
  int64_t extra_ = 0;
  /// Bytes in memory, whether or not the program has let go of them.
  int64_t held_ = 0;
  Outcome outcome_;
};

}  // namespace aliquot
