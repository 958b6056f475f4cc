// State that exists once in a process, and that a forked child, such as a DataLoader's worker, can
// still use.
#pragma once

#include <concepts>
#include <mutex>

namespace aliquot {

/// The base of every type that `process_wide` makes. fork() takes the mutexes of all of them, so
/// the child finds each unlocked and its state whole. They may nest in any order. Do nothing under
/// one that could need Python's lock, which the forking thread holds.
struct ProcessState {
  virtual ~ProcessState() = default;
  /// Called by fork() with all the mutexes held, so it must take none and allocate no tensor.
  virtual void before_fork() {}
  /// Called in the child, which has only the forking thread, with all the mutexes still held.
  virtual void in_forked_child() {}

  std::mutex mutex;
};

/// For `process_wide` alone.
void guard_across_forks(ProcessState& state);

/// The process's one `State`, made at the first call. It is never destroyed, as other threads may
/// still use it during exit.
template <std::derived_from<ProcessState> State>
State& process_wide() {
  static State* const kState = [] {
    auto* state = new State();
    guard_across_forks(*state);
    return state;
  }();
  return *kState;
}

}  // namespace aliquot
