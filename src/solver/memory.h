// Predicts a rank's memory from the Layout that the engine allocates from.
#pragma once

#include <array>

#include "base/hosts.h"
#include "base/kinds.h"
#include "base/layout.h"
#include "base/policy.h"

namespace aliquot {

/// Bytes of model state on `rank` in a step of so many backward passes, for an optimizer that keeps
/// `moments` fp32 values an element.
Footprint predict_state(const Layout& layout, const Policy& policy, int rank, int moments,
                        int64_t passes = 1);

inline constexpr std::array kStateKinds{Kind::kWeights, Kind::kMaster, Kind::kGradients,
                                        Kind::kOptimizer};

/// Elements of one kind: how many there are, and how many of them a rank owns.
struct StateShare {
  int64_t whole = 0;
  int64_t shard = 0;
  Format format = {};
  int64_t element_bytes = 0;
  bool trainable = false;
};
/// The bytes of model state for `share` alone, for when there is no Layout yet.
Footprint predict_state(const StateShare& share, const Policy& policy, int moments,
                        int64_t passes = 1);

/// The bytes that a rank's update reads and writes.
int64_t predict_updated_bytes(const Layout& layout, const Policy& policy, int moments,
                              int64_t passes = 1);
/// How long the CPU takes over an accelerator's update.
double predict_host_update_seconds(const Layout& layout, const Policy& policy, int moments,
                                   int64_t passes = 1);

/// What every rank holds under plain data parallelism: fp32 weights, gradients and moments.
Footprint predict_data_parallel(const Layout& layout, int moments);

/// The most bytes of gathered weights that are kept, beyond those that an operator is using.
int64_t gather_budget(const Layout& layout);

/// By unit: the size of the block that it is gathered into. Units of about one size take the same,
/// so that any can follow another in a block.
std::vector<int64_t> gather_block_bytes(const Layout& layout);

/// The most bytes of gradients that wait to be summed, beyond the one that backward just made.
int64_t gradient_budget(const Layout& layout);

/// The most bytes of gradients that wait to be summed, with the one that backward just made.
int64_t predict_waiting_gradients(const Layout& layout, const Policy& policy);

/// The size of the buffer that the optimizer in backward sums a gradient into.
int64_t largest_slice_bytes(const Layout& layout, int rank);

/// How many elements of a parameter the update takes at a time. The same in every tier.
int64_t update_elements(const Layout& layout);

/// The size of the buffer through which offloaded state is leased, for one thread at a time.
int64_t staging_bytes(const Layout& layout);
/// How many threads lease at once: a server's worker does while the training thread runs backward.
inline int staging_threads(const Policy& policy) {
  return policy.served ? 2 : 1;
}

/// The pieces in a proxy's buffer start at multiples of this, so that any dtype may view them.
inline constexpr int64_t kProxyAlignment = 16;

/// The buffers through which a shard group exchanges buckets.
struct TransportSizes {
  /// The most that a rank sends in one exchange.
  int64_t capacity = 0;
  /// The staging buffers of a c10d transport. An accelerator has none, but for its proxies.
  int64_t send = 0;
  int64_t receive = 0;
  /// An accelerator's buffer for a whole bucket, which has gradients in fp32 at least.
  int64_t bucket = 0;
};
TransportSizes transport_sizes(const Layout& layout, const Hosts& hosts, const Policy& policy,
                               bool accelerator);

/// The most that tensor-parallel CPU ranks move at a time. It should still be in the cache when the
/// other rank reads it.
inline constexpr int64_t kChunkBytes = 512 * kKiB;

/// What a prediction must know of how a rank is connected.
struct RankSetting {
  bool accelerator = false;
  /// Sharded weights that are not offloaded exist once, and need no all-gather.
  bool shared_memory = false;
  int64_t transport_bytes = 0;
};

struct TierTraffic {
  int64_t read = 0;
  int64_t written = 0;
  /// The part of `read` and `written` that the optimizer's update moves.
  int64_t in_update = 0;
};

struct StepShape {
  /// Backward passes.
  int64_t passes = 1;
  /// How often a forward pass and its backward pass all-gather each weight, on average.
  double fetches = 2;
};

struct StepPrediction {
  /// With the buffers for exchanges, gathered units, waiting gradients and leases.
  Footprint device;
  Footprint host;
  Footprint disk;
  TierTraffic host_traffic;
  TierTraffic disk_traffic;
};

/// The peak bytes in each place, and those moved.
StepPrediction predict_step(const Layout& layout, const Policy& policy, int rank, int moments,
                            const RankSetting& setting, StepShape shape = {});

}  // namespace aliquot
