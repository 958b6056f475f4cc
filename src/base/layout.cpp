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

Range experts_at(int home, int count, int ranks) {
  return {int64_t{count} * home / ranks, int64_t{count} * (home + 1) / ranks};
}

int home_of_expert(int expert, int count, int ranks) {
  return static_cast<int>((int64_t{expert + 1} * ranks - 1) / count);
}

Layout::Layout(const std::vector<ParameterSpec>& specs, int ranks, int64_t unit_bytes, Cut cut,
               int expert_ranks)
    : ranks_(ranks), expert_ranks_(expert_ranks), unit_bytes_(unit_bytes) {
  pack(specs);
  if (cut != Cut::kEven) assign_owners();
  const int64_t bucket_bytes =
      cut == Cut::kWholeTensorsSummedByOwner ? unit_bytes / std::max(1, ranks - 1) : unit_bytes;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    // A home may be sent every rank's gradients of a bucket.
    if (units_[unit].of_experts && units_[unit].owner < 0 && expert_ranks > 1) {
      cut_experts(unit, std::max(unit_bytes / expert_ranks, kSmallestBucketBytes));
    } else {
      cut_buckets(unit, std::max(bucket_bytes, kSmallestBucketBytes));
    }
  }
}

void Layout::pack(const std::vector<ParameterSpec>& specs) {
  std::map<std::tuple<int, Format, bool, bool, bool>, int> open_units;
  for (const auto& spec : specs) {
    const int64_t bytes = spec.numel() * spec.element_bytes;
    const bool of_experts = spec.expert.count > 0 && bytes > 0;
    const bool small = !of_experts && bytes < unit_bytes_ / kSmallParameterDivisor;
    const int64_t limit = small ? unit_bytes_ / kSmallUnitDivisor : unit_bytes_;
    int& index =
        open_units.try_emplace({spec.type, spec.format, spec.trainable, small, of_experts}, -1)
            .first->second;
    const auto is_same_expert = [&] {
      const int last = units_[index].parameters.back();
      const ExpertSpec& other = parameters_[last].expert;
      return !spec.expert.is_stacked() && other.index == spec.expert.index &&
             other.count == spec.expert.count;
    };
    if (index < 0 || units_[index].bytes() + bytes > limit || (of_experts && !is_same_expert())) {
      index = static_cast<int>(units_.size());
      units_.push_back({spec.type, spec.format, spec.element_bytes, spec.trainable});
      units_.back().of_experts = of_experts;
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
    const ExpertSpec& expert = parameters_[unit->parameters.front()].expert;
    const bool has_home = unit->of_experts && !expert.is_stacked();
    unit->owner = has_home ? home_of_expert(expert.index, expert.count, expert_ranks_) : 0;
    for (int rank = unit->owner; rank < ranks_; rank += has_home ? expert_ranks_ : 1) {
      if (load[rank] < load[unit->owner]) unit->owner = rank;
    }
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
  add_buckets(unit_index, {0, unit.size}, step, -1);
}

void Layout::cut_experts(int unit_index, int64_t bucket_bytes) {
  const Unit& unit = units_[unit_index];
  const Parameter& first = parameters_[unit.parameters.front()];
  const auto [count, index] = first.expert;
  const int64_t step = round_up(bucket_bytes / unit.element_bytes, granule(unit));
  if (index >= 0)
    return add_buckets(unit_index, {0, unit.size}, step,
                       home_of_expert(index, count, expert_ranks_));
  const int64_t each = first.numel() / count;
  for (int home = 0; home < expert_ranks_; ++home) {
    const Range experts = experts_at(home, count, expert_ranks_);
    if (!experts.empty())
      add_buckets(unit_index,
                  {experts.begin * each, experts.end == count ? unit.size : experts.end * each},
                  step, home);
  }
}

void Layout::add_buckets(int unit_index, Range all, int64_t step, int home) {
  Unit& unit = units_[unit_index];
  const int holders = unit.owner >= 0 ? 1 : (home >= 0 ? ranks_ / expert_ranks_ : ranks_);
  Range in_shard;
  for (const Range elements : split(all, step)) {
    const int index = static_cast<int>(buckets_.size());
    in_shard = {in_shard.end, in_shard.end + (elements.size() + holders - 1) / holders};
    Bucket bucket{unit_index, elements, {}, home, in_shard};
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
  const auto& [unit, range, spans, home, in_shard] = buckets_[bucket];
  const int owner = units_[unit].owner;
  if ((owner >= 0 && rank != owner) || (home >= 0 && rank % expert_ranks_ != home))
    return {range.begin, range.begin};
  const int64_t before = owner >= 0 ? 0 : (home >= 0 ? rank / expert_ranks_ : rank);
  const int64_t begin = std::min(range.begin + before * in_shard.size(), range.end);
  return {begin, std::min(begin + in_shard.size(), range.end)};
}

Range Layout::piece(int span, int rank) const {
  return intersect(spans_[span].range, slice(spans_[span].bucket, rank));
}

int64_t Layout::shard_size(int unit, int rank) const {
  const std::vector<int>& buckets = units_[unit].buckets;
  const auto last = std::find_if(buckets.rbegin(), buckets.rend(),
                                 [&](int bucket) { return !slice(bucket, rank).empty(); });
  return last == buckets.rend() ? 0 : in_shard(*last, rank, slice(*last, rank)).end;
}

Range Layout::in_shard(int bucket, int rank, Range range) const {
  const Range own = slice(bucket, rank);
  return own.empty() ? Range() : range.shifted(buckets_[bucket].in_shard.begin - own.begin);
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
    most = std::max(most, bucket.in_shard.size() * (ranks_ - 1) * unit.element_bytes);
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
