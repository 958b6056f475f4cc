#include "solver/memory.h"

#include <bit>
#include <cmath>
#include <map>

#include "base/transformed.h"
#include "io/swap_file.h"

namespace aliquot {
namespace {

/// The pool keeps its blocks. Each size needs as many as fit the budget, and two at least: one in
/// use and one on its way.
int64_t predict_pool(const Layout& layout, const Policy& policy) {
  const std::vector<int64_t> blocks = gather_block_bytes(layout);
  std::map<int64_t, std::vector<int64_t>> by_block;
  for (size_t unit = 0; unit < blocks.size(); ++unit) {
    if (blocks[unit] > 0 && !layout.units()[unit].of_experts &&
        layout.units()[unit].bytes() <= policy.tiled_units_over)
      by_block[blocks[unit]].push_back(layout.units()[unit].bytes());
  }
  int64_t bytes = 0;
  for (const auto& [block, sizes] : by_block) {
    const int64_t fitting = gather_budget(layout) / std::ranges::min(sizes);
    bytes += block * std::min(std::ssize(sizes), std::max<int64_t>(2, fitting));
  }
  return bytes;
}

void add_traffic(StepPrediction& prediction, const Layout& layout, const Policy& policy, int rank,
                 const Footprint& state, bool update_on_cpu, StepShape shape) {
  bool updating = false;
  const auto move = [&](Location location, int64_t read, int64_t written) {
    if (location == Location::kDevice) return;
    auto& traffic = location == Location::kHost ? prediction.host_traffic : prediction.disk_traffic;
    traffic = {traffic.read + read, traffic.written + written,
               traffic.in_update + (updating ? read + written : 0)};
  };
  // The CPU works on the host tier in place, and must be sent what is on the device.
  const auto update = [&](Location location, int64_t read, int64_t written) {
    if (!update_on_cpu || location == Location::kDisk) return move(location, read, written);
    if (location == Location::kDevice) move(Location::kHost, written, read);
  };
  int64_t whole = 0;
  int64_t shard = 0;
  for (int index = 0; index < std::ssize(layout.units()); ++index) {
    const Layout::Unit& unit = layout.units()[index];
    whole += unit.trainable ? unit.bytes() : 0;
    shard += unit.trainable ? layout.shard_size(index, rank) * unit.element_bytes : 0;
  }
  Locations at = policy.locations;
  if (policy.optimizer_in_backward) at.gradients = Location::kDevice;
  const auto fetches = shape.fetches * static_cast<double>(shape.passes);
  move(at.weights, std::llround(fetches * static_cast<double>(state[Kind::kWeights])), 0);
  // The first pass writes 16-bit gradients, which the second reads. From then on they may be fp32.
  const int64_t narrow = policy.gradients == Placement::kWhole ? whole : shard;
  const int64_t summed = state[Kind::kGradients] - (policy.separate_sums ? shard : 0);
  move(at.gradients, shape.passes > 1 ? narrow + (shape.passes - 2) * summed : 0,
       narrow + (shape.passes - 1) * summed);
  updating = true;
  if (policy.gradients == Placement::kWhole) move(at.gradients, summed, shard);

  const bool whole_optimizer = policy.optimizer == Placement::kWhole;
  const int64_t updated = whole_optimizer ? whole : shard;
  const int64_t optimizer = state[Kind::kMaster] + state[Kind::kOptimizer];
  update(at.weights, updated, updated);
  update(at.gradients, policy.gradients == Placement::kWhole ? updated : summed, 0);
  update(at.optimizer, optimizer, optimizer);
  if (layout.ranks() > 1 && policy.weights == Placement::kWhole) {
    move(whole_optimizer ? at.gradients : at.weights, shard, whole - shard);
  }
}

}  // namespace

Footprint predict_state(const StateShare& share, const Policy& policy, int moments,
                        int64_t passes) {
  const auto held = [&](Placement placement) {
    return placement == Placement::kWhole ? share.whole : share.shard;
  };
  Footprint bytes;
  bytes[Kind::kWeights] = held(policy.weights) * share.element_bytes;
  if (!share.trainable) return bytes;
  if (!policy.optimizer_in_backward) {
    bytes[Kind::kGradients] =
        held(policy.gradients) *
        (share.element_bytes + (passes > 1 ? low_bits_bytes(share.format) : 0));
  }
  if (policy.separate_sums) bytes[Kind::kGradients] += share.shard * share.element_bytes;
  // A server adds up the ranks' pushes as they arrive.
  if (policy.served && share.shard < share.whole)
    bytes[Kind::kGradients] += share.shard * low_bits_bytes(share.format);
  bytes[Kind::kMaster] = held(policy.optimizer) * low_bits_bytes(share.format);
  const int64_t width =
      policy.byte_moments ? 1 : std::max<int64_t>(share.element_bytes, sizeof(float));
  bytes[Kind::kOptimizer] = held(policy.optimizer) * moments * width;
  return bytes;
}

Footprint predict_state(const Layout& layout, const Policy& policy, int rank, int moments,
                        int64_t passes) {
  Footprint bytes;
  for (int index = 0; index < std::ssize(layout.units()); ++index) {
    const Layout::Unit& unit = layout.units()[index];
    Policy own = policy;
    own.weights = policy.weights_of(unit);
    own.gradients = policy.gradients_of(unit);
    own.separate_sums = policy.separate_sums && own.gradients == Placement::kWhole;
    const Footprint of_unit = predict_state({unit.size, layout.shard_size(index, rank), unit.format,
                                             unit.element_bytes, unit.trainable},
                                            own, moments, passes);
    for (const Kind kind : kStateKinds) bytes[kind] += of_unit[kind];
  }
  return bytes;
}

double predict_host_update_seconds(const Layout& layout, const Policy& policy, int moments,
                                   int64_t passes) {
  // What a rank's share of a host's cores reaches, in bytes a second.
  constexpr double kHostUpdateRate = 2e10;
  return static_cast<double>(predict_updated_bytes(layout, policy, moments, passes)) /
         kHostUpdateRate;
}

int64_t predict_updated_bytes(const Layout& layout, const Policy& policy, int moments,
                              int64_t passes) {
  const Placement updated = policy.optimizer;
  const Footprint state = predict_state(layout, {updated, updated, updated}, 0, moments, passes);
  return 2 * state.total() - state[Kind::kGradients];
}

Footprint predict_data_parallel(const Layout& layout, int moments) {
  Footprint bytes;
  for (const auto& parameter : layout.parameters()) {
    const auto size = parameter.numel() * (is_half(parameter.format) ? 4 : parameter.element_bytes);
    bytes[Kind::kWeights] += size;
    if (!parameter.trainable) continue;
    bytes[Kind::kGradients] += size;
    bytes[Kind::kOptimizer] += size * moments;
  }
  return bytes;
}

int64_t gather_budget(const Layout& layout) {
  return 3 * layout.unit_bytes();
}

std::vector<int64_t> gather_block_bytes(const Layout& layout) {
  const auto size_class = [](const Layout::Unit& unit) {
    return std::bit_width(static_cast<uint64_t>(unit.bytes() - 1));
  };
  std::map<uint64_t, int64_t> largest;
  for (const Layout::Unit& unit : layout.units()) {
    if (!unit.of_experts)
      largest[size_class(unit)] = std::max(largest[size_class(unit)], unit.bytes());
  }
  return transformed(layout.units(), [&](auto& unit) { return largest[size_class(unit)]; });
}

int64_t gradient_budget(const Layout& layout) {
  return 2 * layout.unit_bytes();
}

int64_t predict_waiting_gradients(const Layout& layout, const Policy& policy) {
  int64_t largest = 0;
  int64_t all = 0;
  for (const Layout::Unit& unit : layout.units()) {
    if (!unit.trainable || policy.gradients_of(unit) == Placement::kWhole) continue;
    const bool stacked = layout.parameters()[unit.parameters.front()].expert.is_stacked();
    const int64_t bytes = unit.bytes() / (stacked ? layout.expert_ranks() : 1);
    largest = std::max(largest, bytes > policy.tiled_units_over ? layout.unit_bytes() : bytes);
    all += bytes;
  }
  return std::min(all, gradient_budget(layout) + largest);
}

int64_t largest_slice_bytes(const Layout& layout, int rank) {
  int64_t bytes = 0;
  for (int bucket = 0; bucket < std::ssize(layout.buckets()); ++bucket) {
    const Layout::Unit& unit = layout.units()[layout.buckets()[bucket].unit];
    bytes = std::max(bytes, layout.slice(bucket, rank).size() * unit.element_bytes);
  }
  return bytes;
}

int64_t update_elements(const Layout& layout) {
  // A multiple of the kernels' chunks.
  return round_up(std::max<int64_t>(layout.unit_bytes() / 16, 1), 64 * kKiB);
}

// Five buckets, or about six pieces of the update: three ahead, and three being written back.
int64_t staging_bytes(const Layout& layout) {
  constexpr int64_t kBytesPerElement = 80;
  constexpr int64_t kRoundingBytes = 64 * kBlockBytes;
  int64_t bytes = 0;
  for (const Layout::Bucket& bucket : layout.buckets()) {
    const int64_t width = layout.units()[bucket.unit].element_bytes;
    bytes = std::max(bytes, std::min(bucket.range.size(), update_elements(layout)) *
                                kBytesPerElement * std::max<int64_t>(1, width / 4));
  }
  return round_up(bytes, kBlockBytes) + kRoundingBytes;
}

TransportSizes transport_sizes(const Layout& layout, const Hosts& hosts, const Policy& policy,
                               bool accelerator) {
  TransportSizes sizes{std::max(layout.send_bytes(), 64 * kKiB)};
  if (layout.ranks() == 1) return sizes;
  for (const Layout::Bucket& bucket : layout.buckets()) {
    const Layout::Unit& unit = layout.units()[bucket.unit];
    // A frozen unit may thaw.
    const int64_t width = is_half(unit.format) ? 4 : unit.element_bytes;
    if (accelerator) sizes.bucket = std::max(sizes.bucket, bucket.range.size() * width);
  }
  const int64_t terms = !accelerator || policy.compress_gradients ? layout.receive_bytes() : 0;
  const bool shrinks = policy.compress_gradients || policy.compress_weights || policy.host_copy;
  if (hosts.count() > 1 && (!accelerator || shrinks)) {
    // A proxy passes on up to a whole bucket, whose pieces are padded.
    sizes.send = sizes.receive = round_up(std::max(sizes.capacity, terms), kProxyAlignment) +
                                 4 * kProxyAlignment * layout.ranks();
  } else if (!accelerator) {
    sizes.send = sizes.capacity;
    sizes.receive = terms;
  }
  return sizes;
}

StepPrediction predict_step(const Layout& layout, const Policy& policy, int rank, int moments,
                            const RankSetting& setting, StepShape shape) {
  const Locations& at = policy.locations;
  StepPrediction prediction;
  const Footprint state = predict_state(layout, policy, rank, moments, shape.passes);
  const std::array places{&prediction.device, &prediction.host, &prediction.disk};
  for (const Kind kind : kStateKinds) {
    (*places.at(static_cast<size_t>(at.of(kind))))[kind] = state[kind];
  }

  const bool fetched =
      at.weights != Location::kDevice ||
      (policy.weights == Placement::kSharded && layout.ranks() > 1 && !setting.shared_memory);
  int64_t& buffers = prediction.device[Kind::kBuffers];
  int64_t& on_cpu = setting.accelerator ? prediction.host[Kind::kBuffers] : buffers;
  buffers = setting.transport_bytes + predict_waiting_gradients(layout, policy);
  if (policy.optimizer_in_backward) buffers += largest_slice_bytes(layout, rank);
  if (policy.served && (fetched || layout.ranks() > 1)) {
    for (const Layout::Unit& unit : layout.units()) buffers += unit.bytes();
  } else if (fetched) {
    buffers += predict_pool(layout, policy);
  }
  if (at.farthest() != Location::kDevice)
    buffers += staging_bytes(layout) * staging_threads(policy);
  if (at.farthest() == Location::kDisk) on_cpu += SwapFile::kMemoryBytes;
  const bool update_on_cpu = setting.accelerator && at.optimizer != Location::kDevice;
  if (update_on_cpu && at != Locations{Location::kHost, Location::kHost, Location::kHost}) {
    on_cpu += staging_bytes(layout);
  }
  add_traffic(prediction, layout, policy, rank, state, update_on_cpu, shape);
  return prediction;
}

}  // namespace aliquot
