#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <array>

#include "dispatch/layer.h"

namespace aliquot {

/// The state of the running pass. It travels in torch's thread-local state, so it reaches the
/// threads that autograd uses for the pass, and no others.
struct PassContext {
  /// By place: the pass's own layer, which replaces an installed one; or null.
  std::array<std::shared_ptr<Layer>, static_cast<size_t>(Place::kCount)> layers{};
  /// The places of `layers` that are not null.
  Places own = 0;
  /// The places whose installed layers apply to the pass.
  Places installed = ~Places{0};
  /// The factor that a backward pass's gradients carry.
  double loss_scale = 1;
  /// No prepared model takes a gradient from it.
  bool dry_run = false;

  Layer* at(Place place) const { return layers.at(static_cast<size_t>(place)).get(); }
  /// A copy that has `layer` at its place.
  PassContext with(std::shared_ptr<Layer> layer) const;
  /// A copy in which `place` is left to the installed layer.
  PassContext without(Place place) const;
};

inline std::shared_ptr<Layer> unowned(Layer& layer) {
  return {std::shared_ptr<void>(), &layer};
}

/// Valid until the innermost PassScope ends. Outside all, it has the defaults.
const PassContext& current_pass();

/// Changes the context of the calling thread, and of its backward passes, while it lives.
class PassScope {
 public:
  [[nodiscard]] explicit PassScope(const PassContext& context) { enter(context); }
  /// Adds `layer` to the current context; null adds none. When a backward pass throws, autograd's
  /// other threads may go on for a moment, so a layer that they can see must be shared.
  [[nodiscard]] explicit PassScope(std::shared_ptr<Layer> layer);
  /// For a layer that outlives the scope and all of its backward passes.
  [[nodiscard]] explicit PassScope(Layer& layer) : PassScope(unowned(layer)) {}
  ~PassScope();

 private:
  void enter(const PassContext& context);

  std::optional<c10::DebugInfoGuard> guard_;
};

}  // namespace aliquot
