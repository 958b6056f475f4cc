#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <array>

#include "dispatch/layer.h"

namespace aliquot {

/// The state of the running pass. It travels in torch's thread-local state, so it reaches the
/// threads that autograd uses for the pass, and no others.
struct PassContext {
  /// By place: the pass's own layer, which replaces an installed one; or null.
  std::array<Layer*, static_cast<size_t>(Place::kCount)> layers{};
  /// The places whose installed layers apply to the pass.
  Places installed = ~Places{0};
  /// The factor that a backward pass's gradients carry.
  double loss_scale = 1;
  /// No prepared model takes a gradient from it.
  bool dry_run = false;

  Layer*& at(Place place) { return layers.at(static_cast<size_t>(place)); }
  Layer* at(Place place) const { return layers.at(static_cast<size_t>(place)); }
};

/// Valid until the innermost PassScope ends. Outside all, it has the defaults.
const PassContext& current_pass();

/// Changes the context of the calling thread, and of its backward passes, while it lives.
class PassScope {
 public:
  explicit PassScope(const PassContext& context);
  /// Adds `layer`, which must outlive the scope, to the current context. Null adds none.
  explicit PassScope(Layer* layer);

 private:
  c10::DebugInfoGuard guard_;
};

}  // namespace aliquot
