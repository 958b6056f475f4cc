#include "params/in_backward_guard.h"

#include "dispatch/layer.h"
namespace aliquot {

bool InBackwardGuard::is_edited(int parameter) const {
  return weights_.edits().find(parameter) != nullptr || !find_tag(weights_.user_tensor(parameter));
}

bool InBackwardGuard::before_gradient(int parameter) {
  if (spoilt_) refuse("backward()");
  if (states_[parameter] != State::kNone) {
    fail("parameter '", weights_.name(parameter),
         "' has a gradient already, and update_in_backward cannot add to one; make one backward "
         "pass for each step, with use_reentrant=False in any checkpoint, and call "
         "optimizer.zero_grad() after the step",
         weights_.is_non_local(parameter)
             ? ". A tensor-parallel weight also gets two if one pass uses it both in shards and "
               "whole, as a custom Function does; such a model cannot have this option"
             : "");
  }
  if (!begun_) update_->set_groups(current_());
  begun_ = true;
  if (!update_->trains(parameter)) return false;
  const bool replicated = weights_.shards().local_shard(parameter).is_shared();
  const bool held =
      is_edited(parameter) || weights_.numpy().has_array(parameter) || (replicated && !on_given_);
  states_[parameter] = held ? State::kHeld : State::kGiven;
  announce_unseen_write(weights_.tensor(parameter));
  weights_.residency().withhold(parameter, true);
  return !held && !replicated;
}

void InBackwardGuard::refuse(const std::string& what) const {
  if (spoilt_) {
    fail(what,
         " came after a step that failed, where update_in_backward had changed the weights and "
         "the optimizer's state already; load a checkpoint, with the optimizer");
  }
  fail(what,
       " came between backward() and optimizer.step(), where update_in_backward has changed some "
       "weights already; take the step first, or if backward() raised, load a checkpoint");
}

void InBackwardGuard::abandon() {
  for (int parameter = 0; parameter < std::ssize(states_); ++parameter) {
    if (is_pending(parameter)) weights_.residency().withhold(parameter, false);
    forget(parameter);
  }
  begun_ = false;
  spoilt_ = false;
}

std::optional<std::string> InBackwardGuard::end(Groups& groups) {
  if (spoilt_) refuse("optimizer.step()");
  if (const auto stale = std::ranges::find(states_, State::kStepped); stale != states_.end()) {
    fail("the gradient of '", weights_.name(static_cast<int>(stale - states_.begin())),
         "' is from the step before, and update_in_backward has not kept it; call "
         "optimizer.zero_grad() after each step");
  }
  if (!std::exchange(begun_, false)) return std::nullopt;
  std::optional<std::string> error;
  for (int parameter = 0; parameter < std::ssize(states_); ++parameter) {
    if (!is_pending(parameter)) continue;
    weights_.residency().withhold(parameter, false);
    if (std::exchange(states_[parameter], State::kStepped) == State::kHeld || !is_edited(parameter))
      continue;
    error = concat("parameter '", weights_.name(parameter),
                   "' was changed between backward() and optimizer.step(), after "
                   "update_in_backward had updated it; change it after the step");
  }
  if (encode(groups) != encode(update_->groups())) {
    groups = update_->groups();
    error =
        "the optimizer's settings changed between backward() and optimizer.step(), and "
        "update_in_backward took the step with the earlier ones; set them before backward()";
  }
  return error;
}

}  // namespace aliquot
