#include "schedule/async_schedule.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace aliquot {

AsyncSchedule::AsyncSchedule(Schedule schedule, PipelineShape shape, bool vertical_sync)
    : schedule_(schedule), shape_(std::move(shape)), vertical_sync_(vertical_sync) {
  if (!is_asynchronous(schedule)) fail("a synchronous schedule has steps; use make_programs");
  check_shape(schedule, shape_);
  leads_ = leads_of(shape_);
  owed_.resize(shape_.pipeline_ranks());
}

std::vector<Program> AsyncSchedule::feed(int64_t count) {
  if (schedule_ == Schedule::kPipeDream2BW && count > 0) return lower(shape_, take_batch(count));
  // One at a time, so that where a receive is placed does not depend on `count`.
  std::vector<Program> programs(shape_.workers());
  while (count-- > 0) programs = lower(shape_, take_micro_batch(), std::move(programs));
  return programs;
}

std::vector<Program> AsyncSchedule::drain() {
  Orders orders(shape_.pipeline_ranks());
  for (int rank = 0; rank < shape_.pipeline_ranks(); ++rank) {
    const int64_t first = fed_ - fed_ % shape_.replicas[rank];
    if (schedule_ == Schedule::kPipeDream && first < fed_) owed_[rank].push_back({first, fed_});
    repay(rank, 0, orders);
  }
  fed_ = batches_ = 0;
  return lower(shape_, orders);
}

int64_t AsyncSchedule::oldest_version(int pipeline_rank) const {
  if (schedule_ == Schedule::kPipeDream2BW) return std::max<int64_t>(0, batches_ - 1);
  // All the replicas in a round use one version.
  const int replicas = shape_.replicas[pipeline_rank];
  const int64_t first = fed_ - fed_ % replicas;
  const Lead leader = leads_[vertical_sync_ ? 0 : pipeline_rank];
  const int64_t updates = std::max<int64_t>(0, first / leader.replicas - leader.warm_up);
  return updates * leader.replicas / replicas;
}

Orders AsyncSchedule::take_micro_batch() {
  Orders orders(shape_.pipeline_ranks());
  const int64_t end = fed_ + 1;
  for (int rank = 0; rank < shape_.pipeline_ranks(); ++rank) {
    orders[rank].push_back({Action::Kind::kForward, rank, fed_, end, oldest_version(rank)});
    if (end % shape_.replicas[rank] == 0) owed_[rank].push_back({end - shape_.replicas[rank], end});
    repay(rank, leads_[rank].warm_up, orders);
  }
  fed_ = end;
  return orders;
}

Orders AsyncSchedule::take_batch(int64_t count) {
  if (count < shape_.pipeline_ranks()) {
    fail("schedule='pipedream-2bw' needs at least as many micro-batches in a batch as the ",
         shape_.pipeline_ranks(), " stages, but got ", count,
         "; give more, or use schedule='1f1b'");
  }
  Orders orders(shape_.pipeline_ranks());
  const std::vector<Range> rounds = split({fed_, fed_ + count}, shape_.replicas[0]);
  for (int rank = 0; rank < shape_.pipeline_ranks(); ++rank) {
    // This batch's weights come from the batch before last. Replicas can make a batch so few rounds
    // that the warm-up would reach past it.
    repay(rank, latest_rounds_, orders);
    for (const auto [first, end] : rounds) {
      orders[rank].push_back({Action::Kind::kForward, rank, first, end, oldest_version(rank)});
      owed_[rank].push_back({first, end, end == fed_ + count});
      repay(rank, leads_[rank].warm_up, orders);
    }
  }
  fed_ += count;
  ++batches_;
  latest_rounds_ = rounds.size();
  return orders;
}

void AsyncSchedule::repay(int pipeline_rank, size_t kept, Orders& orders) {
  for (std::deque<Owed>& owed = owed_[pipeline_rank]; owed.size() > kept; owed.pop_front()) {
    const auto [first, end, updates] = owed.front();
    orders[pipeline_rank].push_back({Action::Kind::kBackward, pipeline_rank, first, end});
    if (updates)
      orders[pipeline_rank].push_back({Action::Kind::kUpdate, pipeline_rank, first, end});
  }
}

}  // namespace aliquot
