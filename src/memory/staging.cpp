#include "memory/staging.h"

#include "io/direct_file.h"
#include "memory/pinned.h"

namespace aliquot {

Buffer Staging::make_buffer(int64_t bytes) const {
  return device_.is_cpu() && !far_.is_cpu()
             ? allocate_pinned(*ledger_, Kind::kBuffers, bytes, far_)
             : allocate(*ledger_, Kind::kBuffers, bytes, at::kByte, device_);
}

void Staging::reclaim(std::list<Returned>::iterator returned) {
  reclaimed_.order_before_current();
  returned->last_use.order_before_current();
  if (returned->write) returned->write->wait();
  reclaimed_ = StreamPoint(device_);
  part_of(returned->block).unused.add(returned->block.place);
  returned_.erase(returned);
}

Staging::Part& Staging::own_part() {
  const std::thread::id self = std::this_thread::get_id();
  // The part that it holds, or else one that nobody does.
  Part& part = *std::ranges::min_element(parts_, {}, [&](const Part& each) {
    return each.blocks_out == 0 ? 1 : (each.holder == self ? 0 : 2);
  });
  part.holder = self;
  return part;
}

Staging::Block Staging::take(Range bytes) {
  home_.require();
  const std::lock_guard lock(mutex_);
  if (!buffer_.tensor.defined()) {
    buffer_ = make_buffer(capacity_ * std::ssize(parts_));
    for (int64_t i = 0; i < std::ssize(parts_); ++i)
      parts_[i].unused.add(Range{0, capacity_}.shifted(i * capacity_));
    reclaimed_ = StreamPoint(device_);
  }
  const int64_t lead = bytes.begin % kBlockBytes;
  const int64_t size = round_up(lead + bytes.size(), kBlockBytes);
  for (Part& part = own_part();;) {
    if (const auto place = part.unused.take(size)) {
      ++part.blocks_out;
      reclaimed_.order_before_current();
      return {buffer_.tensor.narrow(0, place->begin + lead, bytes.size()), *place};
    }
    if (returned_.empty()) break;
    reclaim(returned_.begin());
  }
  Buffer own = make_buffer(size);
  at::Tensor placed = own.tensor.narrow(0, lead, bytes.size());
  return {std::move(placed), {}, std::move(own)};
}

void Staging::give_back(Block block, std::unique_ptr<Copy> write) {
  const std::lock_guard lock(mutex_);
  if (!block.place.empty()) --part_of(block).blocks_out;
  if (!write && device_.is_cpu()) return part_of(block).unused.add(block.place);
  returned_.push_back({std::move(block), StreamPoint(device_), std::move(write)});
}

void Staging::drain() {
  const std::lock_guard lock(mutex_);
  while (!returned_.empty()) reclaim(returned_.begin());
}

void Staging::shrink() {
  drain();
  const std::lock_guard lock(mutex_);
  reclaimed_.wait();
  buffer_ = {};
  std::ranges::fill(parts_, Part{});
}

}  // namespace aliquot
