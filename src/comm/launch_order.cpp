#include "comm/launch_order.h"

#include <utility>

namespace aliquot {

std::shared_ptr<void> LaunchOrder::allow_direct_launches() {
  ++direct_launchers_;
  return {nullptr, [this](void*) { --direct_launchers_; }};
}

Sequencer::WorkHandle LaunchOrder::enqueue(Sequencer& group, Seconds timeout, Request request,
                                           bool unordered, std::any attachment) {
  const std::lock_guard lock(mutex_);
  if (direct_launchers_ > 0) {
    for (const auto& [other, announced] : std::exchange(unconfirmed_, {}))
      other->wait(announced, timeout, "the other ranks to launch their collectives");
    change_to(&group);
    request.position = positions_[&group];
  }
  Sequencer::WorkHandle handle =
      unordered ? group.enqueue_unordered(std::move(request), std::move(attachment))
                : group.enqueue(std::move(request), std::move(attachment));
  if (group_ == &group) {
    timeout_ = timeout;
    latest_.at(unordered ? 1 : 0) = handle;
  }
  return handle;
}

void LaunchOrder::launch_directly(const std::function<void()>& launch) {
  if (direct_launchers_ == 0) return launch();
  const std::lock_guard lock(mutex_);
  change_to(nullptr);
  launch();
}

void LaunchOrder::note_unconfirmed(Sequencer& group, Sequencer::WorkHandle announced) {
  const std::lock_guard lock(mutex_);
  unconfirmed_[&group] = std::move(announced);
}

void LaunchOrder::restart(Sequencer& group) {
  if (direct_launchers_ == 0) return;
  const std::lock_guard lock(mutex_);
  positions_[&group] = 0;
}

void LaunchOrder::change_to(Sequencer* group) {
  for (auto& [other, position] : positions_) position += other == group ? 0 : 1;
  if (group == group_) return;
  const char* const what = "the other ranks to launch their collectives";
  for (const std::weak_ptr<Sequencer::Work>& each : std::exchange(latest_, {})) {
    const Sequencer::WorkHandle handle = each.lock();
    if (!handle || group_->wait_unless_stuck(handle, timeout_, what)) continue;
    // The ranks that it lacks are waiting, in another group, for this one to go on.
    group_->wait(group_->enqueue_unordered({RequestKind::kDisplace}), timeout_, what);
    break;
  }
  group_ = group;
}

}  // namespace aliquot
