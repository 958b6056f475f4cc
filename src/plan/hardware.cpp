#include "plan/hardware.h"

#include "base/error.h"
#include "base/sizes.h"
#include "engine/device.h"
#include "graph/costs.h"
#include "plan/measure.h"

namespace aliquot {
namespace {

constexpr int64_t kGiB = 1024 * kMiB;
/// The part of a data sheet's figure that large matmuls, and memory and links, are taken to reach.
constexpr double kComputeReached = 0.65;
constexpr double kBandwidthReached = 0.8;

/// A data sheet's figures: TFLOP/s without sparsity, and GB/s each way.
struct Preset {
  const char* name;
  int64_t memory_gib;
  double half_flops;
  double fp32_flops;
  double memory;
  double within_host;
  double to_host;
  double between_hosts;
  int64_t host_memory_gib;
  Format precision = Format::kBf16;
};

/// Hosts of 8: with NVLink and a DGX's network and memory, or else with PCIe 4 and 100 Gbit/s.
constexpr auto kPresets = std::to_array<Preset>({
    {"v100", 32, 125, 15.7, 900, 150, 16, 50, 512, Format::kF16},
    {"a100-40gb", 40, 312, 19.5, 1555, 300, 32, 200, 1024},
    {"a100-80gb", 80, 312, 19.5, 2039, 300, 32, 200, 2048},
    {"h100", 80, 989, 67, 3350, 450, 64, 400, 2048},
    {"h200", 140, 989, 67, 4800, 450, 64, 400, 2048},
    {"l4", 22, 121, 30.3, 300, 32, 32, 12.5, 384},
    {"l40s", 45, 362, 91.6, 864, 32, 32, 12.5, 1024},
    {"rtx-4090", 24, 165, 82.6, 1008, 32, 32, 12.5, 256},
});

void fill_from(Cluster& cluster, const Cluster& preset) {
  for_each_figure([&](const char* /*name*/, auto member) {
    if (cluster.*member == 0) cluster.*member = preset.*member;
  });
}

void check_figures(const Cluster& cluster, const PlanOptions& options) {
  for (const auto& [name, ranks] :
       {std::pair("ranks", cluster.ranks), std::pair("ranks_per_host", cluster.ranks_per_host)}) {
    if (ranks < 0 || ranks > kMostRanksPlanned)
      fail<OptionError>(name, "=", ranks, " is not from 1 to ", kMostRanksPlanned);
  }
  for_each_figure([&](std::string_view name, auto member) {
    const auto figure = static_cast<double>(cluster.*member);
    // Someone who writes 80 means GB, and would get a plan that is silently wrong.
    if (figure == 0 || (figure >= 1e4 && figure <= 1e21)) return;
    fail<OptionError>(name, "=", figure, " is not from 1e4 to 1e21; it counts ",
                      name == "flops" ? "operations" : "bytes", ", unless it has a unit");
  });
  if (options.fewest && cluster.ranks > 0)
    fail<OptionError>("fewest finds the number of ranks; leave ranks=", cluster.ranks, " out");
}

}  // namespace

int64_t Hardware::overhead_bytes() const {
  // On a CPU the code that training pages in; on a GPU its context, NCCL, and the allocator's
  // fragmentation.
  return device.is_cpu() ? 32 * kMiB : kGiB + cluster.device_memory / 32;
}

int64_t Hardware::budget(int64_t beside) const {
  // A budget counts a CPU's libraries, but not a GPU's context.
  return (cluster.device_memory - beside - (device.is_cpu() ? 0 : overhead_bytes())) / kMiB * kMiB;
}

Hosts Hardware::hosts() const {
  std::vector<std::string> names(cluster.ranks);
  for (int rank = 0; rank < cluster.ranks; ++rank)
    names[rank] = std::to_string(rank / cluster.ranks_per_host);
  return Hosts(names);
}

Hardware hardware_of(const Cluster& cluster, const PlanOptions& options) {
  check_figures(cluster, options);
  std::vector<std::string> names{"here", "cpu"};
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  check_choice("device", cluster.device, names);
  const auto* preset = std::ranges::find(kPresets, cluster.device, &Preset::name);
  const bool of_gpus = preset != kPresets.end();

  Hardware hardware{cluster, of_gpus ? at::kCUDA : at::kCPU, cluster.device == "here"};
  if (of_gpus) hardware.precision = preset->precision;
  if (options.precision) hardware.precision = parse_precision("precision", *options.precision);
  Cluster& own = hardware.cluster;
  if (const auto type = hardware.here ? present_accelerator() : std::nullopt)
    hardware.device = {*type, 0};
  const int devices = of_gpus ? 8 : count_devices(hardware.device);
  if (options.fewest && own.ranks_per_host == 0 && hardware.device.is_cpu())
    fail<OptionError>("fewest on a CPU needs ranks_per_host, the most that one host takes");
  if (own.ranks == 0) own.ranks = of_gpus ? 1 : devices;
  if (own.ranks_per_host == 0) own.ranks_per_host = hardware.device.is_cpu() ? own.ranks : devices;

  if (of_gpus) {
    constexpr double kRate = 1e9 * kBandwidthReached;
    const double flops =
        hardware.precision == Format::kF32 ? preset->fp32_flops : preset->half_flops;
    fill_from(own, {.device_memory = preset->memory_gib * kGiB,
                    .host_memory = preset->host_memory_gib * kGiB,
                    .flops = 1e12 * kComputeReached * flops,
                    .memory_bandwidth = kRate * preset->memory,
                    .within_host = kRate * preset->within_host,
                    .between_hosts = kRate * preset->between_hosts,
                    .to_host = kRate * preset->to_host});
  } else if (hardware.here) {
    fill_from(own, measure_here(hardware, options.offload_dir));
  }
  const Speeds usual = speeds_of(at::kCPU);
  fill_from(own, {.host_memory = 64 * kGiB,
                  .flops = usual.flops,
                  .memory_bandwidth = usual.memory_bytes,
                  .within_host = usual.memory_bytes / 2,
                  .between_hosts = 1.25e9 * kBandwidthReached,
                  .to_host = usual.memory_bytes,
                  .to_disk = own.disk_space > 0 || options.offload_dir ? 2e9 : 0});
  if (own.device_memory == 0) {
    // Python and torch take about this much before any model is built.
    own.device_memory = std::max<int64_t>(1, own.host_memory / own.ranks_per_host - kGiB / 2);
  }
  return hardware;
}

}  // namespace aliquot
