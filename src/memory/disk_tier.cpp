// The disk tier: rooms in a swap file.
#include <ATen/ops/empty.h>

#include "io/swap_file.h"
#include "memory/buffer.h"
#include "memory/tiers.h"

namespace aliquot {
namespace {

struct Disk {
  Disk(const Path& folder, TierAccountPtr account, Ledger& memory, OnTierFailure on_failure)
      : file(folder, std::move(on_failure)),
        account(std::move(account)),
        buffers(memory.record(Kind::kBuffers, SwapFile::kMemoryBytes)) {}

  SwapFile file;
  TierAccountPtr account;
  Ledger::Entry buffers;
};

/// An accelerator's tensor passes through pinned memory.
class DiskCopy final : public Copy {
 public:
  DiskCopy(std::shared_ptr<Disk> disk, bool writing, Range bytes, at::Tensor tensor)
      : disk_(std::move(disk)), near_(std::move(tensor)) {
    if (!near_.is_cpu()) {
      const at::Tensor far = bytes_of(near_);
      near_ = at::empty({bytes.size()}, at::TensorOptions(at::kByte).pinned_memory(true));
      if (writing) {
        near_.copy_(far);
      } else {
        destination_ = far;
      }
    }
    ticket_ = writing ? disk_->file.write(bytes, near_.const_data_ptr())
                      : disk_->file.read(bytes, near_.data_ptr());
    (writing ? disk_->account->bytes_written : disk_->account->bytes_read) += bytes.size();
  }
  DiskCopy(const DiskCopy&) = delete;
  DiskCopy& operator=(const DiskCopy&) = delete;
  ~DiskCopy() override {
    const Stopwatch watch(disk_->account->waited);
    disk_->file.finish(ticket_);
  }

  bool done() const override { return disk_->file.done(ticket_); }

  void wait() override {
    const Stopwatch watch(disk_->account->waited);
    disk_->file.wait(ticket_);
    if (destination_.defined()) std::exchange(destination_, {}).copy_(near_);
  }

 private:
  std::shared_ptr<Disk> disk_;
  at::Tensor near_;
  at::Tensor destination_;
  SwapFile::Ticket ticket_;
};

class DiskRoom final : public Room {
 public:
  DiskRoom(std::shared_ptr<Disk> disk, Kind kind, int64_t bytes)
      : disk_(std::move(disk)),
        bytes_(bytes),
        reserved_(disk_->file.reserve(bytes)),
        entry_(disk_->account->ledger->record(kind, bytes)) {}
  DiskRoom(const DiskRoom&) = delete;
  DiskRoom& operator=(const DiskRoom&) = delete;
  ~DiskRoom() override { disk_->file.release(reserved_); }

  std::unique_ptr<Copy> write(int64_t offset, at::Tensor from) override {
    return start(true, offset, std::move(from));
  }
  std::unique_ptr<Copy> read(int64_t offset, at::Tensor into) override {
    return start(false, offset, std::move(into));
  }

 private:
  std::unique_ptr<Copy> start(bool writing, int64_t offset, at::Tensor tensor) {
    const Range bytes = place_in_room(bytes_, offset, tensor).shifted(reserved_.begin);
    return std::make_unique<DiskCopy>(disk_, writing, bytes, std::move(tensor));
  }

  std::shared_ptr<Disk> disk_;
  int64_t bytes_;
  Range reserved_;
  Ledger::Entry entry_;
};

class DiskTier final : public Tier {
 public:
  explicit DiskTier(std::shared_ptr<Disk> disk) : disk_(std::move(disk)) {}

  std::unique_ptr<Room> reserve(Kind kind, int64_t bytes) override {
    return std::make_unique<DiskRoom>(disk_, kind, bytes);
  }
  void set_aside(int64_t bytes) override { disk_->file.set_aside(bytes); }

  double bandwidth() override {
    std::call_once(measured_, [&] {
      const auto uncounted = std::make_shared<Ledger>();
      const Buffer buffer = allocate(*uncounted, Kind::kBuffers, 2 * kMiB, at::kByte, at::kCPU);
      // Zeros are no work for a disk that compresses.
      bandwidth_ = measure_bandwidth(*this, fill_with_noise(buffer.tensor));
    });
    return bandwidth_;
  }

 private:
  static const at::Tensor& fill_with_noise(const at::Tensor& bytes) {
    auto* words = static_cast<uint64_t*>(bytes.data_ptr());
    for (size_t i = 0; i < bytes.nbytes() / sizeof(uint64_t); ++i)
      words[i] = i * 0x9E3779B97F4A7C15;
    return bytes;
  }

  std::shared_ptr<Disk> disk_;
  std::once_flag measured_;
  double bandwidth_ = 0;
};

}  // namespace

std::unique_ptr<Tier> make_disk_tier(const Path& folder, TierAccountPtr account, Ledger& memory,
                                     OnTierFailure on_failure) {
  return std::make_unique<DiskTier>(
      std::make_shared<Disk>(folder, std::move(account), memory, std::move(on_failure)));
}

}  // namespace aliquot
