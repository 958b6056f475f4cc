// The host tier of an accelerator: pinned memory, copied on a stream of its own.
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include "internals/streams.h"
#include "memory/pinned.h"
#include "memory/tiers.h"
#include "memory/user_p2p.h"

namespace aliquot {
namespace {

/// Where the caller's tensor is on the device, waiting only orders streams. Otherwise the CPU may
/// be the next to use it, and the thread waits.
class StreamedCopy final : public Copy {
 public:
  StreamedCopy(at::Tensor to, at::Tensor from, bool callers_on_cpu, c10::Stream stream,
               TierAccountPtr account)
      : to_(std::move(to)),
        from_(std::move(from)),
        blocking_(callers_on_cpu),
        callers_stream_(current_stream(stream.device())),
        account_(std::move(account)) {
    // No stream orders a copy from one part of the host to another.
    if (to_.is_cpu() && from_.is_cpu()) stream.synchronize();
    point_past_user_p2p(stream.device()).order_before(stream);
    const c10::StreamGuard guard(stream);
    to_.copy_(from_, /*non_blocking=*/true);
    end_ = StreamPoint(stream);
  }
  ~StreamedCopy() override {
    try {
      finish();
      // The tensor may now be freed, and torch hands it out again on that stream.
      end_.order_before(callers_stream_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says it
    }
  }

  bool done() const override { return end_.reached(); }
  void wait() override {
    const Stopwatch watch(account_->waited);
    finish();
  }

 private:
  void finish() const { blocking_ ? end_.wait() : end_.order_before_current(); }

  at::Tensor to_;
  at::Tensor from_;
  bool blocking_;
  c10::Stream callers_stream_;
  TierAccountPtr account_;
  StreamPoint end_{at::kCPU};
};

class StreamedAllocation final : public Allocation {
 public:
  /// Memory that is `unset` is zeroed only if the first copy does not fill it. Another allocation
  /// may have had it before, and queued copies of it on `stream`.
  StreamedAllocation(Buffer memory, bool unset, c10::Stream stream, TierAccountPtr account)
      : memory_(std::move(memory)), unset_(unset), stream_(stream), account_(std::move(account)) {}

  std::unique_ptr<Copy> start(bool writing, int64_t offset, at::Tensor tensor) override {
    at::Tensor to = bytes_at(range_in_allocation(memory_.tensor.numel(), offset, tensor), writing);
    at::Tensor from = bytes_of(tensor);
    if (!writing) std::swap(to, from);
    return std::make_unique<StreamedCopy>(to, from, tensor.is_cpu(), stream_, account_);
  }
  at::Tensor on_cpu(Range bytes) override {
    if (!memory_.tensor.is_cpu()) return {};
    const Stopwatch watch(account_->waited);
    stream_.synchronize();
    return bytes_at(bytes, false);
  }

 private:
  at::Tensor bytes_at(Range bytes, bool writing) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(unset_, false) && !(writing && bytes.size() == memory_.tensor.numel())) {
      stream_.synchronize();
      memory_.tensor.zero_();
    }
    return memory_.tensor.narrow(0, bytes.begin, bytes.size());
  }

  Buffer memory_;
  std::mutex mutex_;
  bool unset_;
  c10::Stream stream_;
  TierAccountPtr account_;
};

class PinnedTier final : public Tier {
 public:
  PinnedTier(at::Device device, TierAccountPtr account)
      : stream_(new_stream(device, Priority::kNormal)),
        account_(std::move(account)),
        pool_(std::make_shared<PinnedPool>(account_->ledger, device)) {}

  std::unique_ptr<Allocation> reserve(Kind kind, int64_t bytes) override {
    const bool brief = kind == Kind::kActivations;
    return std::make_unique<StreamedAllocation>(
        brief ? pool_->take(kind, bytes)
              : allocate_pinned(*account_->ledger, kind, bytes, stream_.device()),
        brief, stream_, account_);
  }

 private:
  at::Tensor make_test_buffer() const override {
    return at::empty({4 * kMiB}, at::TensorOptions(at::kByte).device(stream_.device()));
  }

  c10::Stream stream_;
  TierAccountPtr account_;
  std::shared_ptr<PinnedPool> pool_;
};

}  // namespace

std::shared_ptr<Tier> make_pinned_tier(at::Device device, TierAccountPtr account) {
  return std::make_shared<PinnedTier>(device, std::move(account));
}

std::unique_ptr<Allocation> allocation_over(const at::Tensor& memory, TierAccountPtr account) {
  return std::make_unique<StreamedAllocation>(Buffer{bytes_of(memory), {}}, false,
                                              current_stream(memory.device()), std::move(account));
}

}  // namespace aliquot
