#pragma once

#include "plan/hardware.h"

namespace aliquot {

/// Bytes that a rank moves.
struct Load {
  double within_host = 0;
  double between_hosts = 0;
  double host = 0;
  double disk = 0;
  /// Read or written in its device's memory.
  double memory = 0;

  Load operator+(const Load& other) const {
    return {within_host + other.within_host, between_hosts + other.between_hosts, host + other.host,
            disk + other.disk, memory + other.memory};
  }
  Load operator*(double times) const {
    return {within_host * times, between_hosts * times, host * times, disk * times, memory * times};
  }
  Load& operator+=(const Load& other) { return *this = *this + other; }

  /// The time that it takes from the model. Between CPU ranks of a host, the cores do the copying.
  double working_seconds(const Hardware& hardware) const {
    return memory / hardware.cluster.memory_bandwidth +
           (hardware.device.is_cpu() ? within_host / hardware.cluster.within_host : 0);
  }

  /// The time of the slowest link, which may pass while the model computes.
  double link_seconds(const Hardware& hardware) const {
    const Cluster& cluster = hardware.cluster;
    return std::max({hardware.device.is_cpu() ? 0 : within_host / cluster.within_host,
                     between_hosts * hardware.sharing() / cluster.between_hosts,
                     host / cluster.to_host,
                     disk > 0 ? disk * hardware.sharing() / cluster.to_disk : 0});
  }

  double seconds(const Hardware& hardware) const {
    return working_seconds(hardware) + link_seconds(hardware);
  }
};

}  // namespace aliquot
