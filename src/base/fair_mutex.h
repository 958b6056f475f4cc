#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace aliquot {

/// A recursive mutex that threads get in the order in which they asked. With the standard one, a
/// thread that locks in a loop, and waits for another rank while it holds it, starves the others.
class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    if (owner_ != std::this_thread::get_id()) {
      turn_.wait(lock, [&, number = next_++] { return serving_ == number; });
      owner_ = std::this_thread::get_id();
    }
    ++depth_;
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    if (--depth_ > 0) return;
    owner_ = {};
    if (++serving_ != next_) turn_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable turn_;
  std::thread::id owner_;
  int depth_ = 0;
  uint64_t next_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace aliquot
