#pragma once

#include "plan/hardware.h"

namespace aliquot {

/// Bytes that a rank moves, by the link that they cross.
struct BytesMoved {
  double within_host = 0;
  double between_hosts = 0;
  double host = 0;
  double disk = 0;
  /// Read or written in its device's memory.
  double memory = 0;

  BytesMoved operator+(const BytesMoved& other) const {
    return {within_host + other.within_host, between_hosts + other.between_hosts, host + other.host,
            disk + other.disk, memory + other.memory};
  }
  BytesMoved operator*(double times) const {
    return {within_host * times, between_hosts * times, host * times, disk * times, memory * times};
  }
  BytesMoved& operator+=(const BytesMoved& other) { return *this = *this + other; }

  /// The time that cannot overlap with compute. Between CPU ranks of a host, the cores copy.
  double working_seconds(const Hardware& hardware) const {
    return memory / hardware.cluster.memory_bandwidth +
           (hardware.device.is_cpu() ? within_host / hardware.cluster.within_host : 0);
  }

  /// The time of the slowest link, which can overlap with compute.
  double link_seconds(const Hardware& hardware) const {
    const Cluster& cluster = hardware.cluster;
    return std::max({hardware.device.is_cpu() ? 0 : within_host / cluster.within_host,
                     between_hosts * hardware.local_ranks() / cluster.between_hosts,
                     host / cluster.to_host,
                     disk > 0 ? disk * hardware.local_ranks() / cluster.to_disk : 0});
  }

  double seconds(const Hardware& hardware) const {
    return working_seconds(hardware) + link_seconds(hardware);
  }
};

}  // namespace aliquot
