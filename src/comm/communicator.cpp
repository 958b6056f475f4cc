#include "comm/communicator.h"

namespace aliquot {

int Communicator::rank_of(int job_rank) const {
  const std::vector<int>& ranks = job_ranks();
  const auto found = std::ranges::lower_bound(ranks, job_rank);
  return found != ranks.end() && *found == job_rank ? static_cast<int>(found - ranks.begin())
                                                    : size();
}

Sequencer::WorkHandle Communicator::pass_fence(const Request& fence) const {
  const std::string what = "the other ranks in " + fence.label;
  const auto enqueue_to = [&](Group* subgroup) {
    return subgroup->sequencer().enqueue({fence.kind, model, fence.label});
  };
  while (true) {
    std::vector<Sequencer::WorkHandle> beside = transformed(subgroups, enqueue_to);
    Sequencer::WorkHandle handle = sequencer().enqueue(fence);
    wait(handle, what);
    for (size_t i = 0; i < beside.size(); ++i) {
      Sequencer& other = subgroups[i]->sequencer();
      // An interrupt that is over may have been left in that group's queues.
      for (other.wait(beside[i], timeout, what);
           beside[i]->interrupted_for && !handle->interrupted_for;) {
        other.wait(beside[i] = enqueue_to(subgroups[i]), timeout, what);
      }
    }
    if (handle->interrupted_for) {
      sequencer().handle_interrupt(*handle->interrupted_for);
      if (fence.kind != RequestKind::kInterrupt) continue;
    }
    if (fence.kind != RequestKind::kSyncPoint) return handle;
    LaunchOrder& order = group->root().launch_order();
    order.restart(sequencer());
    for (Group* subgroup : subgroups) order.restart(subgroup->sequencer());
    if (after_sync_point) after_sync_point(fence.label);
    return handle;
  }
}

}  // namespace aliquot
