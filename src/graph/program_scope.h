#pragma once

#include "dispatch/pass_context.h"

namespace aliquot {

/// A PassScope around the user's program, which may start or stop torch.profiler. The profiler's
/// state shares a stack with the contexts. It is kept on top, as only there can it be stopped, and
/// as a plain scope would discard it on ending.
class ProgramScope {
 public:
  /// `context` is a PassContext, or a shared pointer to a layer.
  explicit ProgramScope(const auto& context) {
    beneath_profiler([&] { scope_.emplace(context); });
  }
  ~ProgramScope() {
    beneath_profiler([&] { scope_.reset(); });
  }

 private:
  static void beneath_profiler(const auto& change) {
    using Stack = c10::ThreadLocalDebugInfo;
    const auto kind = c10::DebugInfoKind::PROFILER_STATE;
    std::shared_ptr<c10::DebugInfoBase> profiler;
    try {
      if (Stack::get(kind) != nullptr) profiler = Stack::_pop(kind);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it is under another's entry
    }
    change();
    if (profiler) Stack::_push(kind, std::move(profiler));
  }

  std::optional<PassScope> scope_;
};

}  // namespace aliquot
