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
class LateCopier {
 public:
  const HomeProcess& home() const { return home_; }

  int64_t start(void* to, const void* from, size_t bytes) {
    const std::lock_guard lock(mutex_);
    queue_.push_back({to, from, bytes});
    if (queue_.size() == 1) changed_.notify_all();
    return finished_ + std::ssize(queue_);
  }

  bool done(int64_t number) const { return finished_ >= number; }

  void wait(int64_t number) {
    if (done(number) || home_.forked()) return;
    std::unique_lock lock(mutex_);
    wanted_ = std::max(wanted_, number);
    changed_.notify_all();
    changed_.wait(lock, [&] { return done(number); });
  }

 private:
  static constexpr std::chrono::milliseconds kDelay{2};

  struct Job {
    void* to;
    const void* from;
    size_t bytes;
  };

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

  HomeProcess home_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Job> queue_;
  std::atomic<int64_t> finished_ = 0;
  int64_t wanted_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

struct LateLink {
  std::shared_ptr<LateCopier> copier;
  TierAccountPtr account;
};

class LateCopy final : public Copy {
 public:
  LateCopy(LateLink link, int64_t number, std::array<at::Tensor, 2> ends)
      : link_(std::move(link)), number_(number), ends_(std::move(ends)) {}
  LateCopy(const LateCopy&) = delete;
  LateCopy& operator=(const LateCopy&) = delete;
  ~LateCopy() override { link_.copier->wait(number_); }

  bool done() const override { return link_.copier->done(number_); }
  void wait() override {
    link_.copier->home().require();
    const Stopwatch watch(link_.account->waited);
    link_.copier->wait(number_);
  }

 private:
  LateLink link_;
  int64_t number_;
  std::array<at::Tensor, 2> ends_;
};

class LateAllocation final : public Allocation {
 public:
  LateAllocation(LateLink link, Buffer memory)
      : link_(std::move(link)), memory_(std::move(memory)) {}

  std::unique_ptr<Copy> write(int64_t offset, at::Tensor from) override {
    return start(address(offset, from), from.const_data_ptr(), from);
  }
  std::unique_ptr<Copy> read(int64_t offset, at::Tensor into) override {
    const void* from = address(offset, into);
    if (into.numel() > 0) std::memset(into.data_ptr(), 0xFF, into.nbytes());
    return start(into.data_ptr(), from, into);
  }

 private:
  void* address(int64_t offset, const at::Tensor& tensor) const {
    link_.copier->home().require();
    return static_cast<std::byte*>(memory_.tensor.data_ptr()) +
           range_in_allocation(memory_.tensor.numel(), offset, tensor).begin;
  }

  std::unique_ptr<Copy> start(void* to, const void* from, const at::Tensor& tensor) {
    return std::make_unique<LateCopy>(link_, link_.copier->start(to, from, tensor.nbytes()),
                                      std::array{memory_.tensor, tensor});
  }

  LateLink link_;
  Buffer memory_;
};

class DelayedTier final : public Tier {
 public:
  explicit DelayedTier(LateLink link) : link_(std::move(link)) {}

  std::unique_ptr<Allocation> reserve(Kind kind, int64_t bytes) override {
    return std::make_unique<LateAllocation>(
        link_, allocate(*link_.account->ledger, kind, bytes, at::kByte, at::kCPU));
  }

 private:
  at::Tensor make_test_buffer() const override { return at::empty({kMiB}, at::kByte); }

  LateLink link_;
};

}  // namespace

std::unique_ptr<Tier> make_delayed_tier(TierAccountPtr account) {
  const std::shared_ptr<LateCopier> copier(new LateCopier(), [](const LateCopier* own) {
    if (!own->home().forked()) delete own;
  });
  return std::make_unique<DelayedTier>(LateLink{copier, std::move(account)});
}

}  // namespace aliquot
