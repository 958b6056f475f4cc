// What the engine needs to know of the backward pass that is running.
#pragma once

#include <functional>
#include <memory>

namespace aliquot {

bool in_backward();
/// Whether any thread is in forward-mode AD's `dual_level`. Takes a lock.
bool in_dual_level();

/// Runs something once at the end of a backward pass, however often it is asked to during the pass.
class BackwardEnd {
 public:
  /// Call inside a backward pass; only the first call of the pass counts. A pass that throws does
  /// not run `callback`. With reentrant checkpoints, "the pass" may be an inner one.
  void arm(std::function<void()> callback);
  bool armed() const { return !token_.expired(); }

 private:
  std::weak_ptr<void> token_;
};

}  // namespace aliquot
