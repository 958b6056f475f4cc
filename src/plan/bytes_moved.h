#pragma once

#include "plan/hardware.h"

namespace aliquot {

/// Bytes that a rank moves, by the link that they cross, and the collectives that carry them.
struct BytesMoved {
  double within_host = 0;
  double between_hosts = 0;
  double host = 0;
  double disk = 0;
  /// Read or written in its device's memory.
  double memory = 0;
  double collectives = 0;
  /// The seconds that those take beside their bytes.
  double latency = 0;

  BytesMoved operator+(const BytesMoved& other) const {
    return {within_host + other.within_host,
            between_hosts + other.between_hosts,
            host + other.host,
            disk + other.disk,
            memory + other.memory,
            collectives + other.collectives,
            latency + other.latency};
  }
  BytesMoved operator*(double times) const {
    return {within_host * times, between_hosts * times, host * times,   disk * times,
            memory * times,      collectives * times,   latency * times};
  }
  BytesMoved& operator+=(const BytesMoved& other) { return *this = *this + other; }

  /// The time that cannot overlap with compute. CPU ranks copy, and handle messages, on their
  /// cores.
  double working_seconds(const Hardware& hardware) const {
    return memory / hardware.cluster.memory_bandwidth +
           (hardware.device.is_cpu() ? within_host / hardware.cluster.within_host + latency : 0);
  }

  /// The time of the slowest link, which can overlap with compute.
  double link_seconds(const Hardware& hardware) const {
    const Cluster& cluster = hardware.cluster;
    const double network = between_hosts * hardware.local_ranks() / cluster.between_hosts;
    return std::max(
        {hardware.device.is_cpu() ? network
                                  : latency + std::max(network, within_host / cluster.within_host),
         host / cluster.to_host, disk > 0 ? disk * hardware.local_ranks() / cluster.to_disk : 0});
  }

  double seconds(const Hardware& hardware) const {
    return working_seconds(hardware) + link_seconds(hardware);
  }
};

}  // namespace aliquot
