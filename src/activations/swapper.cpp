#include "activations/swapper.h"

#include "internals/keys.h"
#include "internals/raw_access.h"
#include "solver/trace.h"

namespace aliquot {
namespace {

constexpr int64_t kSmallestSwapped = 4 * kKiB;
// A program may keep thousands of tensors, and each operator looks for those that it has let go of.
constexpr size_t kMostLookedAt = 256;

std::weak_ptr<Ledger>& running_account() {
  static auto* const kAccount = new std::weak_ptr<Ledger>();
  return *kAccount;
}

bool is_ours_alone(const Value& value) {
  return value.held && value.held.use_count() == 1;
}

bool is_saved_in(const Value& value, Range positions) {
  const std::shared_ptr<Block> block = value.block.lock();
  return block && std::ranges::any_of(block->saves, [&](const auto& weak) {
           const std::shared_ptr<Saved> saved = weak.lock();
           return saved && saved->position >= positions.begin && saved->position < positions.end;
         });
}

/// Forgets the values that are gone, and those for which `done` is true.
template <class Queue, class Done>
void go_through(Queue& queue, const Done& done) {
  std::erase_if(queue, [&](const std::weak_ptr<Value>& weak) {
    const ValuePtr value = weak.lock();
    return !value || done(value);
  });
}

}  // namespace

void Swapper::add(const ValuePtr& value) {
  if (!tier_ || value->bytes < kSmallestSwapped || value->device != device_) return;
  if (!has_data(value->held)) return;
  (value->swap.value_or(false) ? leaving_ : kept_).push_back(value);
  if (kept_.size() < next_sweep_) return;
  go_through(kept_, [](const ValuePtr&) { return false; });
  next_sweep_ = 2 * kept_.size() + kMostLookedAt;
}

void Swapper::start_writing(const ValuePtr& value) {
  const Unintercepted plain;
  std::unique_ptr<Allocation> allocation = tier_->reserve(Kind::kActivations, value->bytes);
  stop_watching(value->held);
  value->copy = allocation->write(0, whole_storage(value->held));
  value->allocation = std::move(allocation);
  writing_.push_back(value);
  largest_ = std::max(largest_, value->bytes);
}

int64_t Swapper::unplanned_headroom() const {
  return aliquot::unplanned_headroom(largest_, !device_.is_cpu());
}

void Swapper::start_reading(const ValuePtr& value) {
  const Unintercepted plain;
  c10::Storage storage = allocate_storage(value->bytes, value->device);
  value->copy = value->allocation->read(0, whole_storage(storage));
  value->hold(std::move(storage), account_.get());
  value->arriving = true;
}

/// Waits for the value's copy. If that has failed, the value stays where it was intact.
void Swapper::finish(Value& value) try {
  const Unintercepted plain;
  if (value.copy) value.copy->wait();
  value.copy = nullptr;
  value.arriving = false;
} catch (...) {
  if (value.arriving) {
    value.let_go();
  } else {
    value.copy = nullptr;
    value.allocation = nullptr;
  }
  throw;
}

void Swapper::finish_writes(int64_t headroom) {
  int64_t bytes = 0;
  go_through(writing_, [&](const ValuePtr& value) {
    const bool over = !value->copy || value->arriving;
    bytes += over ? 0 : value->bytes;
    return over;
  });
  while (!writing_.empty()) {
    const ValuePtr value = writing_.front().lock();
    if (value && bytes <= headroom && !value->copy->done()) return;
    writing_.pop_front();
    if (!value) continue;
    finish(*value);
    value->let_go();
    bytes -= value->bytes;
  }
}

Ledger::Entry Swapper::count_for_running_pass(int64_t bytes) {
  const std::shared_ptr<Ledger> account = running_account().lock();
  return account ? account->record(Kind::kActivations, bytes) : Ledger::Entry();
}

void Swapper::send(int64_t headroom, int64_t position) {
  running_account() = account_;
  for (size_t left = std::min(leaving_.size(), kMostLookedAt); left > 0; --left) {
    const ValuePtr value = leaving_.front().lock();
    leaving_.pop_front();
    if (!value) continue;
    if (is_ours_alone(*value) && !is_saved_in(*value, {position, position + 1})) {
      start_writing(value);
    } else {
      leaving_.push_back(value);
    }
  }
  finish_writes(headroom);
}

c10::Storage Swapper::fetch(const ValuePtr& value) {
  if (c10::Storage storage = value->in_memory()) return storage;
  if (!value->held) start_reading(value);
  go_through(prefetched_, [&](const ValuePtr& each) { return each == value; });
  finish(*value);
  know_as(value, value->held);
  fetched_.push_back(value);
  return value->held;
}

bool Swapper::any_prefetched() {
  go_through(prefetched_, [](const ValuePtr&) { return false; });
  return !prefetched_.empty();
}

bool Swapper::prefetch(const ValuePtr& value, int64_t headroom) {
  for (const Queue* queue : {&prefetched_, &writing_}) {
    for (const auto& weak : *queue) {
      if (const ValuePtr each = weak.lock()) headroom -= each->bytes;
    }
  }
  if (value->bytes > headroom) return false;
  start_reading(value);
  prefetched_.push_back(value);
  return true;
}

void Swapper::drop_far(int64_t position) {
  go_through(fetched_, [&](const ValuePtr& value) {
    if (is_saved_in(*value, {position - kNearOperators + 1, position + 1})) return false;
    if (!value->arriving) value->let_go();
    return true;
  });
}

void Swapper::relieve(int64_t bytes) {
  const auto in_memory = [&] { return account_->held()[Kind::kActivations]; };
  const int64_t target = in_memory() - bytes;
  for (Queue* queue : {&prefetched_, &fetched_}) {
    go_through(*queue, [](const ValuePtr& value) {
      if (!value->arriving && !is_ours_alone(*value)) return false;
      value->let_go();
      return true;
    });
  }
  finish_writes(0);
  for (Queue* queue : {&leaving_, &kept_}) {
    for (size_t i = 0; i < queue->size() && in_memory() > target; ++i) {
      const ValuePtr value = (*queue)[i].lock();
      if (!value || !is_ours_alone(*value)) continue;
      (*queue)[i].reset();
      start_writing(value);
      finish_writes(0);
    }
  }
}

}  // namespace aliquot
