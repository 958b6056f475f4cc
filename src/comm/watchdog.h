#pragma once

#include <c10/core/Stream.h>

#include "comm/sequencer.h"

namespace aliquot {

/// Keeps the time for collectives that were launched before the other ranks were known to have
/// come, since the program may be blocked on the device behind one. If the job fails while one is
/// unfinished, it prints the cause and calls `abort`, which must end them. Thread-safe.
class Watchdog {
 public:
  Watchdog(Sequencer& job, std::function<void()> abort) : job_(job), abort_(std::move(abort)) {}

  /// A collective, or a transfer, is being launched for as long as the result lives, which may
  /// block. `stream` then waits for it.
  [[nodiscard]] std::shared_ptr<void> note_launch(c10::Stream stream);
  /// Fails the job as `group.wait` would, unless `handle` is done in time.
  void watch(Sequencer& group, Sequencer::WorkHandle handle, Seconds timeout, std::string what);

  /// Prints why the job has failed, unless the program's `error` says so: it may be the device's.
  void explain(const std::string& error);
  /// From now on a failure is the process's own end, and calls for nothing.
  void disarm();
  /// Once the job has been left.
  void join();

 private:
  struct Watched {
    Sequencer* group = nullptr;
    Sequencer::WorkHandle handle;
    Seconds timeout{};
    std::string what;
  };

  void run();
  /// Needs the lock.
  void forget_done();
  bool is_idle();

  Sequencer& job_;
  const std::function<void()> abort_;
  std::mutex mutex_;
  std::condition_variable disarming_;
  bool armed_ = true;
  bool explained_ = false;
  std::atomic<int> launching_ = 0;
  std::deque<Watched> watched_;
  std::vector<c10::Stream> streams_;
  /// Starts at the first launch.
  std::thread thread_;
};

}  // namespace aliquot
