#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "base/error.h"

namespace aliquot {

/// A transfer to or from another rank failed. The cause may lie with a third.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// Tells the worker thread that the job has failed, so that it stops waiting for other ranks.
class Alarm {
 public:
  /// While it lives, raising the alarm calls `interrupt`: for a wait that cannot poll.
  class Watch {
   public:
    Watch(Alarm& alarm, std::function<void()> interrupt) : alarm_(alarm) {
      const std::lock_guard lock(alarm_.mutex_);
      alarm_.check();
      alarm_.interrupt_ = std::move(interrupt);
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() {
      const std::lock_guard lock(alarm_.mutex_);
      alarm_.interrupt_ = nullptr;
    }

   private:
    Alarm& alarm_;
  };

  void raise() {
    const std::lock_guard lock(mutex_);
    raised_ = true;
    if (interrupt_) interrupt_();
  }

  void check() const {
    if (raised_) fail("the job has failed");
  }

 private:
  std::atomic<bool> raised_ = false;
  std::mutex mutex_;
  std::function<void()> interrupt_;
};

}  // namespace aliquot
