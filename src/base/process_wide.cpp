#include "base/process_wide.h"

#include <pthread.h>

#include <vector>

namespace aliquot {
namespace {

/// Lists itself first, so that its own mutex is taken before the rest of the list is read.
struct ForkRegistry : ProcessState {
  std::vector<ProcessState*> states{this};
};

ForkRegistry& fork_registry();

/// With `held` locked, tries the other mutexes. Gives one that is busy, having unlocked those that
/// it took, or null once it holds all.
ProcessState* try_lock_all(const ProcessState* held) {
  ForkRegistry& registry = fork_registry();
  if (held != &registry && !registry.mutex.try_lock()) return &registry;
  for (size_t next = 1; next < registry.states.size(); ++next) {
    ProcessState* state = registry.states[next];
    if (state == held || state->mutex.try_lock()) continue;
    while (next-- > 0) {
      if (registry.states[next] != held) registry.states[next]->mutex.unlock();
    }
    return state;
  }
  return nullptr;
}

/// As std::lock does, it waits for a mutex only while it holds none, so no order can deadlock.
void prepare_fork() {
  for (ProcessState* busy = &fork_registry(); busy != nullptr;) {
    std::unique_lock lock(busy->mutex);
    busy = try_lock_all(busy);
    if (busy == nullptr) lock.release();
  }
  for (ProcessState* state : fork_registry().states) state->before_fork();
}

void unlock_after_fork() {
  const std::vector<ProcessState*>& states = fork_registry().states;
  for (size_t next = states.size(); next-- > 0;) states[next]->mutex.unlock();
}

void resume_forked_child() {
  for (ProcessState* state : fork_registry().states) state->in_forked_child();
  unlock_after_fork();
}

ForkRegistry& fork_registry() {
  static ForkRegistry* const kRegistry = [] {
    ::pthread_atfork(prepare_fork, unlock_after_fork, resume_forked_child);
    return new ForkRegistry();
  }();
  return *kRegistry;
}

}  // namespace

void guard_across_forks(ProcessState& state) {
  const std::lock_guard lock(fork_registry().mutex);
  fork_registry().states.push_back(&state);
}

}  // namespace aliquot
