#include "params/weight_locks.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>

#include "internals/backward.h"

namespace aliquot {
namespace {

struct WeightLockState {
  std::mutex mutex;
  std::condition_variable changed;
  /// Threads, not counting a writer's own reads.
  int readers = 0;
  /// Those that wait too.
  int writers = 0;
  bool writing = false;
};

WeightLockState*& weight_lock_state() {
  static WeightLockState* state = [] {
    // The threads that hold it do not exist in a child.
    ::pthread_atfork(nullptr, nullptr, [] { weight_lock_state() = new WeightLockState(); });
    return new WeightLockState();
  }();
  return state;
}

thread_local bool is_reading_weights = false;
thread_local int weight_writes_here = 0;

}  // namespace

WeightReadLock::WeightReadLock()
    : counted_(!is_reading_weights && weight_writes_here == 0 && !in_backward()) {
  if (!counted_) return;
  WeightLockState& state = *weight_lock_state();
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] { return state.writers == 0; });
  ++state.readers;
  is_reading_weights = true;
}

WeightReadLock::~WeightReadLock() {
  if (!counted_) return;
  WeightLockState& state = *weight_lock_state();
  const std::lock_guard lock(state.mutex);
  is_reading_weights = false;
  if (--state.readers == 0 && state.writers > 0) state.changed.notify_all();
}

WeightWriteLock::WeightWriteLock() {
  if (weight_writes_here++ > 0) return;
  WeightLockState& state = *weight_lock_state();
  std::unique_lock lock(state.mutex);
  ++state.writers;
  if (is_reading_weights && --state.readers == 0) state.changed.notify_all();
  state.changed.wait(lock, [&] { return state.readers == 0 && !state.writing; });
  state.writing = true;
}

WeightWriteLock::~WeightWriteLock() {
  if (--weight_writes_here > 0) return;
  WeightLockState& state = *weight_lock_state();
  const std::lock_guard lock(state.mutex);
  state.writing = false;
  --state.writers;
  if (is_reading_weights) ++state.readers;
  state.changed.notify_all();
}

}  // namespace aliquot
