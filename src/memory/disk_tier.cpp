// The disk tier: allocations in a swap file.
#include <c10/core/StreamGuard.h>

#include "internals/streams.h"
#include "io/swap_file.h"
#include "memory/pinned.h"
#include "memory/tiers.h"
#include "memory/user_p2p.h"

namespace aliquot {
namespace {

/// An accelerator's tensors pass through pinned memory, each way on a stream of its own.
struct DeviceLink {
  std::shared_ptr<PinnedPool> pool;
  c10::Stream uploads;
  c10::Stream downloads;
};

struct DiskTier final : Tier, std::enable_shared_from_this<DiskTier> {
  DiskTier(const Path& folder, at::Device device, TierAccountPtr account, Ledger& memory,
           OnTierFailure on_failure)
      : file(folder, std::move(on_failure)),
        account(std::move(account)),
        buffers(memory.record(Kind::kBuffers, SwapFile::kMemoryBytes)) {
    if (device.is_cpu()) return;
    link = {std::make_shared<PinnedPool>(memory.shared_from_this(), device),
            new_stream(device, Priority::kNormal), new_stream(device, Priority::kNormal)};
  }

  std::unique_ptr<Allocation> reserve(Kind kind, int64_t bytes) override;
  void set_aside(int64_t bytes) override { file.set_aside(bytes); }

  at::Tensor make_test_buffer() const override {
    const auto uncounted = std::make_shared<Ledger>();
    at::Tensor bytes = allocate(*uncounted, Kind::kBuffers, 2 * kMiB, at::kByte, at::kCPU).tensor;
    // Noise, as zeros are no work for a disk that compresses.
    auto* words = static_cast<uint64_t*>(bytes.data_ptr());
    for (size_t i = 0; i < bytes.nbytes() / sizeof(uint64_t); ++i)
      words[i] = i * 0x9E3779B97F4A7C15;
    return bytes;
  }

  SwapFile file;
  TierAccountPtr account;
  Ledger::Entry buffers;
  std::optional<DeviceLink> link;
};

/// A copy of a CPU tensor, which the file's threads use once `ready` has been reached.
class DiskCopy final : public Copy {
 public:
  DiskCopy(std::shared_ptr<DiskTier> disk, bool writing, Range bytes, at::Tensor tensor,
           const StreamPoint& ready = StreamPoint(at::kCPU))
      : disk_(std::move(disk)), tensor_(std::move(tensor)) {
    const auto await_memory = [ready] {
      try {
        ready.wait();
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next call says it
      }
    };
    void* memory = writing ? const_cast<void*>(tensor_.const_data_ptr()) : tensor_.data_ptr();
    work_ = disk_->file.start(writing, bytes, memory, await_memory);
    (writing ? disk_->account->bytes_written : disk_->account->bytes_read) += bytes.size();
  }
  ~DiskCopy() override {
    const Stopwatch watch(disk_->account->waited);
    disk_->file.finish(work_);
  }

  bool done() const override { return disk_->file.done(work_); }

  void wait() override {
    const Stopwatch watch(disk_->account->waited);
    disk_->file.wait(work_);
  }

 private:
  std::shared_ptr<DiskTier> disk_;
  at::Tensor tensor_;
  SwapFile::Work work_;
};

/// A copy of an accelerator's tensor. Only the file's threads wait for the device. A read goes on
/// to the device when it is waited for.
class DeviceDiskCopy final : public Copy {
 public:
  DeviceDiskCopy(const std::shared_ptr<DiskTier>& disk, bool writing, Range bytes,
                 const at::Tensor& tensor)
      : uploads_(disk->link->uploads),
        callers_stream_(current_stream(tensor.device())),
        far_(bytes_of(tensor)),
        far_ready_(point_past_user_p2p(tensor.device())),
        must_upload_(!writing) {
    // Placed so that the disk reaches it directly.
    const int64_t lead = bytes.begin % kBlockBytes;
    near_ = disk->link->pool->take(Kind::kBuffers, lead + bytes.size());
    near_.tensor = near_.tensor.narrow(0, lead, bytes.size());
    // The block's last owner may have left an upload from it.
    StreamPoint near_ready(uploads_);
    if (writing) {
      near_ready.order_before(disk->link->downloads);
      near_ready = copy_on(disk->link->downloads, near_.tensor, far_);
    }
    on_disk_ = std::make_unique<DiskCopy>(disk, writing, bytes, near_.tensor, near_ready);
  }
  ~DeviceDiskCopy() override {
    try {
      // The tensor may now be freed, and torch hands it out again on that stream.
      uploaded_.order_before(callers_stream_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says it
    }
  }

  bool done() const override { return on_disk_->done(); }

  void wait() override {
    on_disk_->wait();
    if (std::exchange(must_upload_, false)) uploaded_ = copy_on(uploads_, far_, near_.tensor);
    uploaded_.order_before_current();
  }

 private:
  StreamPoint copy_on(c10::Stream stream, const at::Tensor& to, const at::Tensor& from) const {
    far_ready_.order_before(stream);
    const c10::StreamGuard guard(stream);
    to.copy_(from, /*non_blocking=*/true);
    return StreamPoint(stream);
  }

  c10::Stream uploads_;
  c10::Stream callers_stream_;
  at::Tensor far_;
  StreamPoint far_ready_;
  bool must_upload_;
  Buffer near_;
  StreamPoint uploaded_{at::kCPU};
  /// Last, so that it is over before either tensor is let go.
  std::unique_ptr<DiskCopy> on_disk_;
};

class DiskAllocation final : public Allocation {
 public:
  DiskAllocation(std::shared_ptr<DiskTier> disk, Kind kind, int64_t bytes)
      : disk_(std::move(disk)),
        bytes_(bytes),
        reserved_(disk_->file.reserve(bytes)),
        entry_(disk_->account->ledger->record(kind, bytes)) {}
  ~DiskAllocation() override { disk_->file.release(reserved_); }

  std::unique_ptr<Copy> start(bool writing, int64_t offset, at::Tensor tensor) override {
    const Range bytes = range_in_allocation(bytes_, offset, tensor).shifted(reserved_.begin);
    if (!tensor.is_cpu()) return std::make_unique<DeviceDiskCopy>(disk_, writing, bytes, tensor);
    return std::make_unique<DiskCopy>(disk_, writing, bytes, std::move(tensor));
  }

 private:
  std::shared_ptr<DiskTier> disk_;
  int64_t bytes_;
  Range reserved_;
  Ledger::Entry entry_;
};

std::unique_ptr<Allocation> DiskTier::reserve(Kind kind, int64_t bytes) {
  return std::make_unique<DiskAllocation>(shared_from_this(), kind, bytes);
}

}  // namespace

std::shared_ptr<Tier> make_disk_tier(const Path& folder, at::Device device, TierAccountPtr account,
                                     Ledger& memory, OnTierFailure on_failure) {
  return std::make_shared<DiskTier>(folder, device, std::move(account), memory,
                                    std::move(on_failure));
}

}  // namespace aliquot
