// Torch's ThreadLocalDebugInfo: a stack of entries that follows work to autograd's threads.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/ThreadLocalDebugInfo.h>

namespace aliquot {

inline constexpr std::string_view kDebugInfoName = "aliquot's pass";

/// The kind of the engine's entries. Older releases of torch have only a fixed list of kinds.
template <class Kind = c10::DebugInfoKind>
Kind debug_info_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return Kind::TEST_INFO_2;
  } else {
    return Kind(&kDebugInfoName);
  }
}

/// Calls `change`, which pushes or pops an entry, and keeps torch.profiler's on top: only there can
/// it be stopped, and the end of an entry below would discard it.
void beneath_profiler(const auto& change) {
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

}  // namespace aliquot
