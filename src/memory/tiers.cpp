#include "memory/tiers.h"

#include "base/clock.h"
#include "base/launch.h"
#include "internals/streams.h"

namespace aliquot {

bool has_host_tier(at::Device device) {
  if (!device.is_cpu()) return true;
  const auto value = process_environment("ALIQUOT_HOST_TIER");
  if (value) check_choice("ALIQUOT_HOST_TIER", *value, {"delayed"});
  return value.has_value();
}

Tiers::Tiers(at::Device device, std::shared_ptr<Ledger> ledger,
             const std::optional<std::filesystem::path>& folder, OnTierFailure on_failure)
    : device_(device),
      has_host_(has_host_tier(device)),
      on_failure_(std::move(on_failure)),
      cpu_ledger_(device.is_cpu() ? std::move(ledger) : host_account_->ledger) {
  // The process may change its directory before the disk is first used.
  if (folder) folder_ = std::filesystem::absolute(*folder);
}

bool Tiers::has(Location location) const {
  return location == Location::kDisk ? folder_.has_value()
                                     : location == Location::kHost && has_host_;
}

Tier* Tiers::find(Location location) {
  home_.require();
  if (!has(location)) return nullptr;
  const std::lock_guard lock(mutex_);
  if (location == Location::kDisk) {
    if (!disk_) disk_ = make_disk_tier(*folder_, device_, disk_account_, *cpu_ledger_, on_failure_);
    return disk_.get();
  }
  if (!host_) {
    host_ = device_.is_cpu() ? make_delayed_tier(host_account_)
                             : make_pinned_tier(device_, host_account_);
  }
  return host_.get();
}

Range range_in_allocation(int64_t size, int64_t offset, const at::Tensor& tensor) {
  const Range place{offset, offset + static_cast<int64_t>(tensor.nbytes())};
  if (offset < 0 || place.end > size || !tensor.is_non_overlapping_and_dense()) {
    fail("a tensor of ", place.size(), " bytes with strides ", tensor.strides(),
         " cannot be copied at offset ", offset, " of an allocation of ", size);
  }
  return place;
}

double Tier::bandwidth() {
  std::call_once(measured_, [&] {
    const at::Tensor buffer = make_test_buffer();
    constexpr int64_t kMeasuredBytes = 32 * kMiB;
    const auto step = static_cast<int64_t>(buffer.nbytes());
    const auto allocation = reserve(Kind::kBuffers, round_up(kMeasuredBytes, step));
    const auto start = Clock::now();
    int64_t moved = 0;
    for (const bool writing : {true, false}) {
      std::vector<std::unique_ptr<Copy>> copies;
      for (int64_t offset = 0; offset < kMeasuredBytes; offset += step, moved += step) {
        copies.push_back(allocation->start(writing, offset, buffer));
      }
      for (const auto& copy : copies) copy->wait();
      synchronize(buffer.device());
    }
    bandwidth_ = static_cast<double>(moved) / seconds_since(start);
  });
  return bandwidth_;
}

}  // namespace aliquot
