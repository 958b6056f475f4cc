#include "base/layout.h"

#include <functional>
#include <map>
#include <numeric>
#include <tuple>

#include "base/transformed.h"

namespace aliquot {
namespace {

// Torch aligns its own tensors so, and BLAS results depend on alignment.
constexpr int64_t kParameterAlignmentBytes = 64;
constexpr int64_t kSmallestSlice = 16;
// However tiny the units, a large tensor is not exchanged in tiny buckets.
constexpr int64_t kSmallestBucketBytes = 64 * kKiB;
// Biases and norms are used out of order with their neighbours, so they get small units of their
// own: touching one then never gathers a large matrix.
constexpr int64_t kSmallParameterDivisor = 64;
constexpr int64_t kSmallUnitDivisor = 16;

}  // namespace

int64_t ParameterSpec::numel() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Layout::Layout(const std::vector<ParameterSpec>& specs, int ranks, int64_t unit_bytes, Cut cut)
    : ranks_(ranks), unit_bytes_(unit_bytes) {
  pack(specs);
  if (cut != Cut::kEven) assign_owners();
  const int64_t bucket_bytes =
      cut == Cut::kWholeTensorsSummedByOwner ? unit_bytes / std::max(1, ranks - 1) : unit_bytes;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    cut_buckets(unit, std::max(bucket_bytes, kSmallestBucketBytes));
  }
}

void Layout::pack(const std::vector<ParameterSpec>& specs) {
  std::map<std::tuple<int, Format, bool, bool>, int> open_units;
  for (const auto& spec : specs) {
    const int64_t bytes = spec.numel() * spec.element_bytes;
    const bool small = bytes < unit_bytes_ / kSmallParameterDivisor;
    const int64_t limit = small ? unit_bytes_ / kSmallUnitDivisor : unit_bytes_;
    int& index =
        open_units.try_emplace({spec.type, spec.format, spec.trainable, small}, -1).first->second;
    if (index < 0 || units_[index].bytes() + bytes > limit) {
      index = static_cast<int>(units_.size());
      units_.push_back({spec.type, spec.format, spec.element_bytes, spec.trainable});
    }
    Unit& unit = units_[index];
    unit.parameters.push_back(static_cast<int>(parameters_.size()));
    parameters_.push_back({spec, index, {unit.size, unit.size + spec.numel()}});
    unit.size = round_up(unit.size + spec.numel(), kParameterAlignmentBytes / spec.element_bytes);
  }
}

// Largest first to the emptiest rank. Trainable units weigh far more, so they are balanced apart.
void Layout::assign_owners() {
  std::vector<Unit*> by_size = transformed(units_, [](Unit& unit) { return &unit; });
  std::ranges::stable_sort(by_size, std::greater(), &Unit::size);
  std::map<bool, std::vector<int64_t>> loads;
  for (Unit* unit : by_size) {
    auto& load = loads.try_emplace(unit->trainable, ranks_).first->second;
    unit->owner = static_cast<int>(std::min_element(load.begin(), load.end()) - load.begin());
    load[unit->owner] += unit->size;
  }
}

int64_t Layout::granule(const Unit& unit) const {
  const int64_t slice = std::max(kSmallestSlice, kParameterAlignmentBytes / unit.element_bytes);
  return slice * (unit.owner >= 0 ? 1 : ranks_);
}

void Layout::cut_buckets(int unit_index, int64_t bucket_bytes) {
  Unit& unit = units_[unit_index];
  if (unit.size == 0) return;
  const int64_t count = (unit.bytes() + bucket_bytes - 1) / bucket_bytes;
  unit.size = round_up(unit.size, granule(unit));
  const int64_t step = round_up((unit.size + count - 1) / count, granule(unit));
  for (const Range elements : split({0, unit.size}, step)) {
    const int index = static_cast<int>(buckets_.size());
    Bucket bucket{unit_index, elements};
    for (const int parameter : unit.parameters) {
      const Range range = intersect(bucket.range, parameters_[parameter].range);
      if (range.empty()) continue;
      bucket.spans.push_back(static_cast<int>(spans_.size()));
      parameters_[parameter].spans.push_back(bucket.spans.back());
      spans_.push_back({parameter, index, range});
    }
    unit.buckets.push_back(index);
    buckets_.push_back(std::move(bucket));
  }
}

Range Layout::slice(int bucket, int rank) const {
  const Range range = buckets_[bucket].range;
  const int unit = buckets_[bucket].unit;
  if (const int owner = units_[unit].owner; owner >= 0) {
    return rank == owner ? range : Range{range.begin, range.begin};
  }
  const int64_t length = range.size() / ranks_;
  return Range{0, length}.shifted(range.begin + rank * length);
}

Range Layout::piece(int span, int rank) const {
  return intersect(spans_[span].range, slice(spans_[span].bucket, rank));
}

int64_t Layout::shard_size(int unit, int rank) const {
  if (units_[unit].buckets.empty()) return 0;
  const int last = units_[unit].buckets.back();
  return in_shard(last, rank, slice(last, rank)).end;
}

Range Layout::in_shard(int bucket, int rank, Range range) const {
  // All of a unit's buckets but the last are the same size.
  const int first = units_[buckets_[bucket].unit].buckets.front();
  return range.shifted((bucket - first) * slice(first, rank).size() - slice(bucket, rank).begin);
}

int64_t Layout::send_bytes() const {
  int64_t most = 0;
  for (const Bucket& bucket : buckets_) {
    most = std::max(most, bucket.range.size() * units_[bucket.unit].element_bytes);
  }
  return most;
}

int64_t Layout::receive_bytes() const {
  int64_t most = 0;
  for (const Bucket& bucket : buckets_) {
    const Unit& unit = units_[bucket.unit];
    const int64_t size = bucket.range.size();
    const int64_t slice = unit.owner >= 0 ? size : size / ranks_;
    most = std::max(most, slice * (ranks_ - 1) * unit.element_bytes);
  }
  return most;
}

int64_t default_unit_bytes(const std::vector<ParameterSpec>& specs, int ranks,
                           Interconnect interconnect) {
  int64_t total = 0;
  for (const auto& spec : specs) total += spec.numel() * spec.element_bytes;
  // In shared memory, a gradient should still be in the cache when it is summed. Each of Gloo's
  // messages wakes several threads. Accelerators pay for latency in proportion to their number, and
  // many of them have room for larger buffers.
  int64_t largest = interconnect == Interconnect::kGloo && ranks > 1 ? 32 * kMiB : 8 * kMiB;
  if (interconnect == Interconnect::kAccelerator) largest = 16 * kMiB * std::clamp(ranks, 4, 16);
  // A small model's buffers are several units. Two ranks have little latency to hide.
  return std::clamp(total / (ranks > 2 ? 16 : 32), 4 * kKiB, largest);
}

}  // namespace aliquot
