#pragma once

#include "optim/in_backward_update.h"
#include "params/weights.h"

namespace aliquot {

/// With the optimizer in backward, a weight may change from the moment that its gradient is made.
/// This refuses whatever could then tell the program from one that updates at the step. The caller
/// holds the gradients' lock, or is the training thread outside a backward pass.
class InBackwardGuard {
 public:
  using Groups = std::vector<ParameterGroup>;

  /// Told of each queued gradient that may be applied. It takes on those that have replicas.
  using OnGiven = std::function<void(int parameter)>;

  /// `current` gives the optimizer's settings as they are now. `on_given` may be empty.
  InBackwardGuard(Weights& weights, std::shared_ptr<InBackwardUpdate> update,
                  std::function<Groups()> current, OnGiven on_given)
      : weights_(weights),
        update_(std::move(update)),
        current_(std::move(current)),
        on_given_(std::move(on_given)) {}

  /// Before a gradient is taken. Gives whether the worker may apply it at once.
  bool before_gradient(int parameter);
  void after_gradient(int parameter) {
    if (on_given_ && states_[parameter] == State::kGiven) on_given_(parameter);
  }
  /// Whether the parameter's gradient is waiting for the step.
  bool is_pending(int parameter) const { return states_[parameter] >= State::kHeld; }
  /// Whether this rank's backward has begun a step that has not ended well.
  bool has_begun() const { return begun_ || spoilt_; }
  /// Throws that `what` came in the middle of a step.
  [[noreturn]] void refuse(const std::string& what) const;
  /// The step has failed after `end`. It counts as begun until it is abandoned.
  void spoil() { spoilt_ = true; }
  /// The parameter's gradient, which is not pending, has been cleared.
  void forget(int parameter) { states_[parameter] = State::kNone; }

  /// The weights are to be loaded anew, so the step that was begun needs no end.
  void abandon();

  /// At the step, before the sync point. Makes `groups` those that backward has used, and gives
  /// what must be raised once the step is over.
  std::optional<std::string> end(Groups& groups);

 private:
  enum class State : uint8_t {
    kNone,
    /// The gradient is from the last step, and has not been cleared.
    kStepped,
    /// The step will update the parameter, which has an edit to merge, a NumPy array on it, or
    /// replicas to all-reduce its gradient with.
    kHeld,
    /// The parameter may be updated at any time.
    kGiven,
  };

  bool is_edited(int parameter) const;

  Weights& weights_;
  std::shared_ptr<InBackwardUpdate> update_;
  std::function<Groups()> current_;
  OnGiven on_given_;
  std::vector<State> states_ = std::vector<State>(weights_.count());
  bool begun_ = false;
  bool spoilt_ = false;
};

}  // namespace aliquot
