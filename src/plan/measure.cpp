#include "plan/measure.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mm.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>

#include <barrier>
#include <future>

#include "dispatch/pass_context.h"
#include "engine/device.h"
#include "internals/streams.h"
#include "memory/resident.h"
#include "memory/tiers.h"
#include "precision/casts.h"
#include "precision/half_matmuls.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr int kTimings = 3;

double copy_rate(const Hardware& hardware, int64_t bytes, at::TensorOptions from,
                 at::TensorOptions to) {
  const double seconds = time_on_ranks(hardware, [&]() -> Task {
    return [source = at::full({bytes / 4}, 1, from.dtype(at::kFloat)),
            target = at::empty({bytes / 4}, to.dtype(at::kFloat))] { target.copy_(source); };
  });
  return static_cast<double>(bytes) / seconds;
}

}  // namespace

double time_on_ranks(const Hardware& hardware, const std::function<Task()>& make_task) {
  cpu_set_t allowed;
  const int cores =
      ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const int ranks = hardware.device.is_cpu() ? hardware.cluster.ranks_per_host : 1;
  const int threads = std::min(ranks, cores);
  std::barrier together(threads);
  const auto time = [&] {
    const auto leave = c10::make_scope_exit([&] { together.arrive_and_drop(); });
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(std::min(cores / threads, at::get_num_threads()));
    speed_up_half_matmuls();
    const PassScope as_if_prepared(std::make_shared<CastLayer>());
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const Task task = make_task();
    // The first makes kernels and touches pages.
    std::array<double, 1 + kTimings> seconds{};
    for (double& each : seconds) {
      together.arrive_and_wait();
      const auto start = Clock::now();
      task();
      synchronize(hardware.device);
      // Ranks that exchange gradients or activations go at the slowest's pace.
      together.arrive_and_wait();
      each = seconds_since(start);
    }
    std::sort(seconds.begin() + 1, seconds.end());
    return seconds.at(1 + kTimings / 2);
  };
  std::vector<std::future<double>> results(threads);
  for (std::future<double>& result : results) result = std::async(std::launch::async, time);
  double total = 0;
  for (std::future<double>& result : results) total += result.get();
  // More ranks than cores take turns.
  return total / threads * ranks / threads;
}

Cluster measure_here(const Hardware& hardware, const std::optional<std::string>& folder) {
  const at::Device device = hardware.device;
  const at::ScalarType type = dtype_of(hardware.precision);
  const int64_t side = device.is_cpu() ? 1024 : 8192;
  const int64_t bytes = device.is_cpu() ? 64 * kMiB : 512 * kMiB;
  Cluster figures{.host_memory = available_bytes()};
  const auto matmul = [&]() -> Task {
    return [x = at::full({side, side}, 1e-3, at::device(device).dtype(type))] { at::mm(x, x); };
  };
  const auto negate = [&]() -> Task {
    return [x = at::full({bytes / 4}, 1.0F, at::device(device))] { x.neg_(); };
  };
  figures.flops = 2 * std::pow(side, 3) / time_on_ranks(hardware, matmul);
  figures.memory_bandwidth = 2 * static_cast<double>(bytes) / time_on_ranks(hardware, negate);
  const at::Device peer = count_devices(device) > 1 ? at::Device(device.type(), 1) : device;
  figures.within_host = copy_rate(hardware, bytes, device, peer);
  if (!device.is_cpu()) {
    figures.to_host = copy_rate(hardware, bytes, device, at::TensorOptions().pinned_memory(true));
    figures.device_memory =
        static_cast<int64_t>(c10::getDeviceAllocator(device.type())->getMemoryInfo(0).second);
  }
  if (!folder) return figures;
  Tiers tiers(at::kCPU, std::make_shared<Ledger>(), *folder, [](const std::string&) {});
  figures.to_disk = tiers.find(Location::kDisk)->bandwidth();
  figures.disk_space = static_cast<int64_t>(std::filesystem::space(*folder).available);
  return figures;
}

}  // namespace aliquot
