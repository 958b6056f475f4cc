#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "base/home_process.h"
#include "base/policy.h"
#include "memory/phase.h"
#include "memory/tier.h"

namespace aliquot {

/// What a tier shares with its allocations and copies.
struct TierAccount {
  std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>();
  /// Seconds that any thread has waited for copies.
  PhaseTotal waited{"offload", Activity::kWait, Lane::kTransfers};
  /// Counted by the disk alone.
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> bytes_written = 0;
};
using TierAccountPtr = std::shared_ptr<TierAccount>;

/// Told, on any thread, that a tier has lost data.
using OnTierFailure = std::function<void(const std::string&)>;

/// Whether the host is another place than `device`. ALIQUOT_HOST_TIER=delayed makes it one for a
/// CPU, with copies that are carried out late, so that the order of copies can be tested there.
bool has_host_tier(at::Device device);

std::shared_ptr<Tier> make_pinned_tier(at::Device device, TierAccountPtr account);
std::shared_ptr<Tier> make_delayed_tier(TierAccountPtr account);
/// For tensors on the CPU or on `device`. `memory` counts its buffers.
std::shared_ptr<Tier> make_disk_tier(const std::filesystem::path& folder, at::Device device,
                                     TierAccountPtr account, Ledger& memory,
                                     OnTierFailure on_failure);

/// An accelerator's flat tensor as an allocation for the CPU, which copies on the current stream.
std::unique_ptr<Allocation> allocation_over(const at::Tensor& memory, TierAccountPtr account);

/// One model's tiers, each made when it is first asked for. Thread-safe.
class Tiers {
 public:
  /// `ledger` counts the memory of `device`.
  Tiers(at::Device device, std::shared_ptr<Ledger> ledger,
        const std::optional<std::filesystem::path>& folder, OnTierFailure on_failure);

  bool has(Location location) const;
  /// Null unless `has(location)`. Throws if the folder cannot be used.
  Tier* find(Location location);
  const TierAccountPtr& account(Location location) const {
    return location == Location::kDisk ? disk_account_ : host_account_;
  }
  /// Counts what is in the CPU's memory.
  const std::shared_ptr<Ledger>& cpu_ledger() const { return cpu_ledger_; }
  void report_failure(const std::string& cause) const { on_failure_(cause); }

 private:
  HomeProcess home_;
  at::Device device_;
  bool has_host_;
  std::optional<std::filesystem::path> folder_;
  OnTierFailure on_failure_;
  TierAccountPtr host_account_ = std::make_shared<TierAccount>();
  TierAccountPtr disk_account_ = std::make_shared<TierAccount>();
  std::shared_ptr<Ledger> cpu_ledger_;
  std::mutex mutex_;
  std::shared_ptr<Tier> host_;
  std::shared_ptr<Tier> disk_;
};

/// The bytes that `tensor` takes from `offset` on. Throws if it does not fit in `size`.
Range range_in_allocation(int64_t size, int64_t offset, const at::Tensor& tensor);

}  // namespace aliquot
