// A host tier for a CPU that behaves as an accelerator's may: a copy happens some time after it is
// started, and until then its destination holds NaN. So code that forgets to wait fails a test.
#include <ATen/ops/empty.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>

#include "memory/buffer.h"
#include "memory/tiers.h"

namespace aliquot {
namespace {

/// Copies in order, each when it is waited for or has lain a while.
class DelayedTier final : public Tier, public std::enable_shared_from_this<DelayedTier> {
 public:
  explicit DelayedTier(TierAccountPtr account) : account(std::move(account)) {}

  std::unique_ptr<Allocation> reserve(Kind kind, int64_t bytes) override;

  int64_t start(void* to, const void* from, size_t bytes) {
    const std::lock_guard lock(mutex_);
    queue_.push_back({to, from, bytes});
    if (queue_.size() == 1) changed_.notify_all();
    return finished_ + std::ssize(queue_);
  }

  bool done(int64_t number) const { return finished_ >= number; }

  void wait(int64_t number) {
    if (done(number) || home.forked()) return;
    std::unique_lock lock(mutex_);
    wanted_ = std::max(wanted_, number);
    changed_.notify_all();
    changed_.wait(lock, [&] { return done(number); });
  }

  const TierAccountPtr account;
  const HomeProcess home;

 private:
  static constexpr std::chrono::milliseconds kDelay{2};

  struct Job {
    void* to;
    const void* from;
    size_t bytes;
  };

  at::Tensor make_test_buffer() const override { return at::empty({kMiB}, at::kByte); }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      changed_.wait_for(lock, kDelay, [&] { return wanted_ > finished_; });
      const Job job = queue_.front();
      if (job.bytes > 0) std::memcpy(job.to, job.from, job.bytes);
      queue_.pop_front();
      ++finished_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Job> queue_;
  std::atomic<int64_t> finished_ = 0;
  int64_t wanted_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

class LateCopy final : public Copy {
 public:
  LateCopy(std::shared_ptr<DelayedTier> tier, int64_t number, std::array<at::Tensor, 2> ends)
      : tier_(std::move(tier)), number_(number), ends_(std::move(ends)) {}
  ~LateCopy() override { tier_->wait(number_); }

  bool done() const override { return tier_->done(number_); }
  void wait() override {
    tier_->home.require();
    const Stopwatch watch(tier_->account->waited);
    tier_->wait(number_);
  }

 private:
  std::shared_ptr<DelayedTier> tier_;
  int64_t number_;
  std::array<at::Tensor, 2> ends_;
};

class LateAllocation final : public Allocation {
 public:
  LateAllocation(std::shared_ptr<DelayedTier> tier, Buffer memory)
      : tier_(std::move(tier)), memory_(std::move(memory)) {}

  std::unique_ptr<Copy> start(bool writing, int64_t offset, at::Tensor tensor) override {
    tier_->home.require();
    const Range bytes = range_in_allocation(memory_.tensor.numel(), offset, tensor);
    void* kept = static_cast<std::byte*>(memory_.tensor.data_ptr()) + bytes.begin;
    if (!writing && !bytes.empty()) std::memset(tensor.data_ptr(), 0xFF, bytes.size());
    const int64_t number = writing ? tier_->start(kept, tensor.const_data_ptr(), bytes.size())
                                   : tier_->start(tensor.data_ptr(), kept, bytes.size());
    return std::make_unique<LateCopy>(tier_, number, std::array{memory_.tensor, tensor});
  }

 private:
  std::shared_ptr<DelayedTier> tier_;
  Buffer memory_;
};

std::unique_ptr<Allocation> DelayedTier::reserve(Kind kind, int64_t bytes) {
  return std::make_unique<LateAllocation>(
      shared_from_this(), allocate(*account->ledger, kind, bytes, at::kByte, at::kCPU));
}

}  // namespace

std::shared_ptr<Tier> make_delayed_tier(TierAccountPtr account) {
  return {new DelayedTier(std::move(account)), [](DelayedTier* tier) {
            if (!tier->home.forked()) delete tier;
          }};
}

}  // namespace aliquot
