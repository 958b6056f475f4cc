// [Note: launch order]
// On one device, NCCL calls on all communicators must be launched one at a time, and in an order
// that agrees with the other devices'.
//
// While the engine has one communicator, only that group's worker launches on it, in the order of
// the responses. The program's own collectives go in *launch slots*, between two responses.
//
// Pipelines, tensor parallelism and replicas launch *directly*, from the thread that runs the
// model, as the program fixes their order. ZeRO's collectives must then keep that order too. So
// before a rank changes communicator, it waits until its worker has launched what it asked for; and
// each request carries its *position*: how many launches on other communicators have come since its
// group's last sync point. A worker launches on the communicator only if all ranks of its group
// have asked at one position. Ranks that have taken different paths are served through host memory,
// which has no such rule. Copying there waits for the device, so a rank asks for nothing until the
// other ranks of its direct collectives are known to be launching those too.
#pragma once

#include <array>

#include "comm/sequencer.h"

namespace aliquot {

/// Keeps one rank's launches in the order of its program; see [Note: launch order]. Thread-safe.
/// No member waits for the device.
class LaunchOrder {
 public:
  /// Positions count for as long as any result of this lives. It must not outlive this object.
  [[nodiscard]] std::shared_ptr<void> allow_direct_launches();

  /// Enqueues a request whose service launches on the group's communicator.
  Sequencer::WorkHandle enqueue(Sequencer& group, Seconds timeout, Request request, bool unordered,
                                std::any attachment);
  /// The position for a request that bypasses `enqueue`, and that may yet share a response with
  /// one.
  int64_t no_position() const { return direct_launchers_ > 0 ? kNoPosition : kAnyPosition; }
  /// Calls `launch`, which may launch on any communicator, after all that was enqueued here.
  void launch_directly(const std::function<void()>& launch);
  /// Inside `launch_directly`. `announced` is done once all ranks of `group` are launching this.
  void note_unconfirmed(Sequencer& group, Sequencer::WorkHandle announced);
  /// After a sync point of `group`: the positions of its ranks are equal again.
  void restart(Sequencer& group);

 private:
  /// Before a launch by the worker of `group`, or a direct one if that is null. Needs the lock.
  void change_to(Sequencer* group);

  std::atomic<int> direct_launchers_ = 0;
  std::recursive_mutex mutex_;
  std::map<Sequencer*, int64_t> positions_;
  std::map<Sequencer*, Sequencer::WorkHandle> unconfirmed_;
  /// The group of the latest requests, its timeout, and the last of those in each of its queues.
  Sequencer* group_ = nullptr;
  Seconds timeout_{};
  std::array<std::weak_ptr<Sequencer::Work>, 2> latest_;
};

}  // namespace aliquot
