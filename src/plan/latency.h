// What a collective takes beside its bytes.
#pragma once

#include <bit>

#include "base/hosts.h"
#include "plan/bytes_moved.h"

namespace aliquot {

enum class CollectiveKind : uint8_t { kAllGather, kReduceScatter, kAllReduce };

/// A rank's processor time for one message that it sends, and one that it receives, over Gloo; and
/// the time of an exchange in shared memory.
inline constexpr double kMessageSeconds = 5e-5;

/// One collective of the engine's among these ranks, without its bytes.
inline BytesMoved one_collective(const Hardware& hardware, const Hosts& hosts,
                                 CollectiveKind kind) {
  const int ranks = hosts.ranks();
  if (ranks == 1) return {};
  const double phases = kind == CollectiveKind::kAllReduce ? 2 : 1;
  if (!hardware.device.is_cpu()) {
    // NCCL's own model of a ring with the LL128 protocol, from its graph/tuning.cc.
    constexpr double kBase = 10e-6;
    constexpr double kStepWithinHost = 1.9e-6;
    constexpr double kStepBetweenHosts = 4e-6;
    const double ring =
        (ranks - hosts.count()) * kStepWithinHost + (hosts.count() - 1) * kStepBetweenHosts;
    return {.collectives = 1, .latency = kBase + phases * ring};
  }
  const bool proxies = hosts.count() > 1 && hosts.largest() > 1;
  const bool brucks = kind == CollectiveKind::kAllGather && hosts.largest() == 1;
  const auto others = static_cast<unsigned>(hosts.count() - 1);
  const double exchanges = proxies ? 2 : 1;
  // The Request and its Response pass a rank's three neighbours in the RankTree.
  const double messages =
      phases * (exchanges + (brucks ? std::bit_width(others) : others)) + std::min(ranks - 1, 3);
  return {.collectives = phases * exchanges, .latency = messages * kMessageSeconds};
}

/// The time that a Request takes up the RankTree, and its Response down. A sync point takes that,
/// and a pass cannot ask for more than a few collectives in it.
inline double negotiation_seconds(int ranks) {
  return 2 * (std::bit_width(static_cast<unsigned>(ranks)) - 1) * kMessageSeconds;
}

}  // namespace aliquot
