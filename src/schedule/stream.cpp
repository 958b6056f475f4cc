#include "schedule/stream.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "schedule/warm_up.h"

namespace aliquot {

Stream::Stream(Schedule schedule, PipelineShape shape, bool vertical_sync)
    : schedule_(schedule), shape_(std::move(shape)), vertical_sync_(vertical_sync) {
  if (!is_asynchronous(schedule)) fail("a synchronous schedule has steps; use make_programs");
  check_shape(schedule, shape_);
  warm_ups_ = warm_ups(shape_);
  owed_.resize(shape_.positions());
}

std::vector<Program> Stream::feed(int64_t count) {
  std::vector<Program> programs(shape_.workers());
  if (schedule_ == Schedule::kPipeDream) {
    // One at a time, so that where a receive is placed does not depend on `count`.
    for (int64_t taken = 0; taken < count; ++taken) lower(shape_, take_micro_batch(), programs);
  } else if (count > 0) {
    lower(shape_, take_batch(count), programs);
  }
  return programs;
}

std::vector<Program> Stream::drain() {
  Orders orders(shape_.positions());
  for (int position = 0; position < shape_.positions(); ++position) {
    const int64_t unfilled = fed_ % shape_.replicas[position];
    if (schedule_ == Schedule::kPipeDream && unfilled > 0) {
      owed_[position].push_back({fed_ - unfilled, fed_, true});
    }
    repay(position, 0, orders);
  }
  fed_ = batches_ = 0;
  std::vector<Program> programs(shape_.workers());
  lower(shape_, orders, programs);
  return programs;
}

int64_t Stream::fed() const {
  return fed_;
}

int64_t Stream::oldest_version(int position) const {
  if (schedule_ == Schedule::kPipeDream2BW) return std::max<int64_t>(0, batches_ - 1);
  // All the replicas in a round use one version.
  const int replicas = shape_.replicas[position];
  const int64_t first = fed_ - fed_ % replicas;
  const int leader = vertical_sync_ ? 0 : position;
  const int64_t updates = std::max<int64_t>(0, first / shape_.replicas[leader] - warm_ups_[leader]);
  return updates * shape_.replicas[leader] / replicas;
}

Orders Stream::take_micro_batch() {
  Orders orders(shape_.positions());
  const int64_t end = fed_ + 1;
  for (int position = 0; position < shape_.positions(); ++position) {
    orders[position].push_back(
        {Action::Kind::kForward, position, fed_, end, oldest_version(position)});
    const int replicas = shape_.replicas[position];
    if (end % replicas == 0) owed_[position].push_back({end - replicas, end, true});
    repay(position, warm_ups_[position], orders);
  }
  fed_ = end;
  return orders;
}

Orders Stream::take_batch(int64_t count) {
  if (count < shape_.positions()) {
    fail("schedule='pipedream-2bw' needs at least as many micro-batches in a batch as the ",
         shape_.positions(), " stages, but got ", count, "; give more, or use schedule='1f1b'");
  }
  Orders orders(shape_.positions());
  const int replicas = shape_.replicas[0];
  const int64_t end = fed_ + count;
  for (int position = 0; position < shape_.positions(); ++position) {
    // This batch's weights come from the batch before last. Replicas can make a batch so few rounds
    // that the warm-up would reach past it.
    repay(position, latest_turns_, orders);
    for (int64_t first = fed_; first < end; first += replicas) {
      const int64_t turn_end = std::min(first + replicas, end);
      orders[position].push_back(
          {Action::Kind::kForward, position, first, turn_end, oldest_version(position)});
      owed_[position].push_back({first, turn_end, turn_end == end});
      repay(position, warm_ups_[position], orders);
    }
  }
  fed_ = end;
  ++batches_;
  latest_turns_ = (count + replicas - 1) / replicas;
  return orders;
}

void Stream::repay(int position, size_t kept, Orders& orders) {
  for (std::deque<Owed>& owed = owed_[position]; owed.size() > kept; owed.pop_front()) {
    const auto [first, end, updates] = owed.front();
    orders[position].push_back({Action::Kind::kBackward, position, first, end});
    if (updates) orders[position].push_back({Action::Kind::kUpdate, position, first, end});
  }
}

}  // namespace aliquot
