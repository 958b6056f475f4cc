#include "params/weight_locks.h"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/process_wide.h"
#include "dispatch/layer.h"
#include "internals/backward.h"

namespace aliquot {
namespace {

struct WeightLockState : ProcessState {
  /// The threads that hold the locks, or wait for them, do not exist in a child.
  void in_forked_child() override {
    std::construct_at(&changed);
    readers.clear();
    writer = {};
    writers = 0;
  }

  std::condition_variable changed;
  /// The thread of each read lock.
  std::vector<std::thread::id> readers;
  std::thread::id writer;
  /// The threads that hold the write lock or wait for it.
  int writers = 0;
};

}  // namespace

WeightReadLock::WeightReadLock() : counted_(!in_backward()) {
  if (!counted_) return;
  auto& state = process_wide<WeightLockState>();
  const std::thread::id me = std::this_thread::get_id();
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] {
    return state.writers == 0 || state.writer == me || std::ranges::count(state.readers, me) > 0;
  });
  state.readers.push_back(me);
}

WeightReadLock::~WeightReadLock() {
  if (!counted_) return;
  auto& state = process_wide<WeightLockState>();
  const std::lock_guard lock(state.mutex);
  const auto own = std::ranges::find(state.readers, std::this_thread::get_id());
  if (own != state.readers.end()) state.readers.erase(own);
  if (state.writers > 0) state.changed.notify_all();
}

bool is_reading_weights() {
  auto& state = process_wide<WeightLockState>();
  const std::lock_guard lock(state.mutex);
  return std::ranges::count(state.readers, std::this_thread::get_id()) > 0;
}

WeightWriteLock::WeightWriteLock() {
  announce_weights_change();
  auto& state = process_wide<WeightLockState>();
  const std::thread::id me = std::this_thread::get_id();
  std::unique_lock lock(state.mutex);
  outermost_ = state.writer != me;
  if (!outermost_) return;
  ++state.writers;
  reads_ = std::erase(state.readers, me);
  state.changed.notify_all();
  state.changed.wait(lock,
                     [&] { return state.readers.empty() && state.writer == std::thread::id(); });
  state.writer = me;
}

WeightWriteLock::~WeightWriteLock() {
  auto& state = process_wide<WeightLockState>();
  const std::lock_guard lock(state.mutex);
  if (!outermost_ || state.writer != std::this_thread::get_id()) return;
  state.readers.insert(state.readers.end(), reads_, std::exchange(state.writer, {}));
  --state.writers;
  state.changed.notify_all();
}

}  // namespace aliquot
