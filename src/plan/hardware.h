// A cluster as the planner sees it: a preset or this machine, with the user's figures on top.
#pragma once

#include "aliquot/plan.h"
#include "config/config.h"

namespace aliquot {

inline constexpr int kMostRanksPlanned = 1 << 16;

/// Calls `visit(name, member)` for each of a Cluster's sizes and rates.
template <class Visit>
void for_each_figure(const Visit& visit) {
  visit("device_memory", &Cluster::device_memory);
  visit("host_memory", &Cluster::host_memory);
  visit("disk_space", &Cluster::disk_space);
  visit("flops", &Cluster::flops);
  visit("memory_bandwidth", &Cluster::memory_bandwidth);
  visit("within_host", &Cluster::within_host);
  visit("between_hosts", &Cluster::between_hosts);
  visit("to_host", &Cluster::to_host);
  visit("to_disk", &Cluster::to_disk);
}

struct Hardware {
  /// Every figure is filled in; `to_disk` is 0 where there is no disk.
  Cluster cluster;
  /// Only its type matters, unless the hardware is `here`.
  at::Device device = at::kCPU;
  bool here = false;
  Format precision = Format::kBf16;

  /// How many ranks share a host's memory, disk and link.
  int local_ranks() const { return std::min(cluster.ranks, cluster.ranks_per_host); }
  /// What a rank needs on its device beside the tensors that a plan counts.
  int64_t overhead_bytes() const;
  /// The `memory` of a rank that holds `beside` apart from what `prepare` counts.
  int64_t budget(int64_t beside) const;
  bool has_tier_for_activations() const { return !device.is_cpu() || cluster.to_disk > 0; }
  Hosts hosts() const;
};

/// Fills in the figures that `cluster` leaves at 0. Throws OptionError.
Hardware hardware_of(const Cluster& cluster, const PlanOptions& options);

}  // namespace aliquot
