// How parameters are packed and divided among ranks. The engine allocates from a Layout and the
// planner predicts from it.
//
// A unit is a flat run of parameters that are all-gathered and reduced together. It is cut into
// buckets, so that no exchange is larger than a fixed buffer, and each bucket into equal slices,
// one a rank and in rank order, as NCCL's collectives need; the unit is padded for that.
// A bucket of experts has slices only for the ranks that are their home.
// A rank's shard of a unit is its slices, end to end. All ranges count the unit's elements.
#pragma once

#include <string>
#include <vector>

#include "base/sizes.h"

namespace aliquot {

/// Which experts a parameter has; see [Note: expert parallelism].
struct ExpertSpec {
  /// How many its layer has; 0 for any other parameter.
  int count = 0;
  /// -1 if it has a slice of each, along its first dimension.
  int index = -1;

  bool is_stacked() const { return count > 0 && index < 0; }
};

/// Those of `count` experts that rank `home` of an expert group of `ranks` has, and the inverse.
Range experts_at(int home, int count, int ranks);
int home_of_expert(int expert, int count, int ranks);

struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;
  /// Tells dtypes apart; the engine passes at::ScalarType's value.
  int type = 0;
  Format format = Format::kF32;
  int64_t element_bytes = 4;
  bool trainable = true;
  ExpertSpec expert = {};

  int64_t numel() const;
};

enum class Cut : uint8_t {
  kEven,
  /// Each unit belongs to one rank, for optimizers that need whole tensors.
  kWholeTensors,
  /// As kWholeTensors, for an owner that is sent every rank's gradients and adds them up itself.
  /// Its buckets are smaller, so that all of those fit its buffer.
  kWholeTensorsSummedByOwner,
};

class Layout {
 public:
  struct Parameter : ParameterSpec {
    int unit = 0;
    Range range = {};
    std::vector<int> spans = {};
  };

  struct Unit {
    int type = 0;
    Format format = Format::kF32;
    int64_t element_bytes = 4;
    bool trainable = true;
    int64_t size = 0;
    /// The rank that holds all of it, or -1 if it is cut evenly.
    int owner = -1;
    std::vector<int> parameters = {};
    std::vector<int> buckets = {};
    /// Whether it has one parameter of stacked experts, or parameters of one expert.
    bool of_experts = false;

    int64_t bytes() const { return size * element_bytes; }
  };

  struct Bucket {
    int unit = 0;
    Range range = {};
    std::vector<int> spans = {};
    /// The rank in each expert group that has a slice of it, or -1 if every rank may.
    int home = -1;
    /// Where a slice lies in its rank's shard, and how long it is unless the bucket ends sooner.
    Range in_shard = {};
  };

  /// The part of one parameter that lies in one bucket.
  struct Span {
    int parameter = 0;
    int bucket = 0;
    Range range = {};
  };

  /// `expert_ranks` divides `ranks`.
  Layout(const std::vector<ParameterSpec>& specs, int ranks, int64_t unit_bytes, Cut cut,
         int expert_ranks = 1);

  int ranks() const { return ranks_; }
  int expert_ranks() const { return expert_ranks_; }
  int64_t unit_bytes() const { return unit_bytes_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::vector<Unit>& units() const { return units_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const std::vector<Span>& spans() const { return spans_; }
  const Unit& unit_of(int parameter) const { return units_[parameters_[parameter].unit]; }

  /// The elements of a bucket, or of a span, that `rank` owns.
  Range slice(int bucket, int rank) const;
  Range piece(int span, int rank) const;

  int64_t shard_size(int unit, int rank) const;
  /// Where `range`, which lies in `slice(bucket, rank)`, lies in that rank's shard.
  Range in_shard(int bucket, int rank, Range range) const;

  /// The most bytes that a rank sends when one bucket is exchanged, and the most that it receives
  /// if it adds up the gradients itself.
  int64_t send_bytes() const;
  int64_t receive_bytes() const;

 private:
  void pack(const std::vector<ParameterSpec>& specs);
  void assign_owners();
  /// What the size of a bucket of this unit is a multiple of.
  int64_t granule(const Unit& unit) const;
  void cut_buckets(int unit, int64_t bucket_bytes);
  void cut_experts(int unit, int64_t bucket_bytes);
  /// Cuts `all` into buckets of `step`.
  void add_buckets(int unit, Range all, int64_t step, int home);

  int ranks_;
  int expert_ranks_;
  int64_t unit_bytes_;
  std::vector<Parameter> parameters_;
  std::vector<Unit> units_;
  std::vector<Bucket> buckets_;
  std::vector<Span> spans_;
};

/// What carries a shard group's collectives. Gloo under a memory budget counts as shared memory, as
/// buffers then matter more than latency.
enum class Interconnect : uint8_t { kSharedMemory, kGloo, kAccelerator };

/// A unit size that is large enough to hide the latency of a collective, and small beside the
/// model. It never falls as `ranks` grow.
int64_t default_unit_bytes(const std::vector<ParameterSpec>& specs, int ranks,
                           Interconnect interconnect);

}  // namespace aliquot
