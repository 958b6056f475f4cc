// The device mesh: a rank's place on the data, pipeline and tensor axes. An unused one has size 1.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/hosts.h"

namespace aliquot {

/// A set of the mesh's dimensions.
enum class Dims : uint8_t {
  kReplicate = 1,
  kShard = 2,
  kPipeline = 4,
  kTensor = 8,
  /// These two group the data-parallel ranks in other ways, and join no other dimension.
  kContext = 16,
  kExpert = 32,
};

constexpr Dims operator|(Dims a, Dims b) {
  return static_cast<Dims>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

/// The ranks that hold the same parameters.
inline constexpr Dims kDataDims = Dims::kReplicate | Dims::kShard;
/// The ranks that have one pipeline rank.
inline constexpr Dims kStageDims = kDataDims | Dims::kTensor;
inline constexpr Dims kAllDims = kStageDims | Dims::kPipeline;

/// The mesh index counts through the tensor axis fastest and the pipeline axis slowest, so that the
/// ranks that communicate most are neighbours.
struct Grid {
  struct Place {
    /// Which pipeline. All its ranks are given the same batches, as are its `context` neighbours.
    int data = 0;
    /// A pipeline rank runs one stage, or several if they are interleaved.
    int pipeline_rank = 0;
    /// Which of the copies of that pipeline rank, which take the micro-batches in turn.
    int replica = 0;
    int tensor = 0;

    bool operator==(const Place&) const = default;
  };

  int data = 1;
  /// How many copies each pipeline rank has.
  std::vector<int> replicas = {1};
  int tensor = 1;
  /// The rank at each mesh index, and its inverse. Both are empty where a rank is its own index.
  std::vector<int> rank_by_index = {};
  std::vector<int> index_by_rank = {};
  /// Each rank's HSDP shard group. A shard group has a full copy of its pipeline rank's state, and
  /// shards it among its own ranks. Empty without hybrid sharding.
  std::vector<int> shard_groups = {};
  /// Local SGD: a shard group is of whole pipelines, and the ranks that have its number step on
  /// their own until they are averaged.
  bool local_sgd = false;
  /// How many neighbouring pipelines share each sample. To ZeRO they are data-parallel ranks.
  int context = 1;
  /// How many neighbouring ranks of a shard group divide the experts.
  int experts = 1;

  auto fields() {
    return std::tie(data, replicas, tensor, rank_by_index, index_by_rank, shard_groups, local_sgd,
                    context, experts);
  }

  int pipeline_ranks() const { return static_cast<int>(replicas.size()); }
  int size() const;
  Place place(int rank) const;
  int rank(Place place) const;
  /// Which batches the ranks at `place` are given, and how many different ones there are.
  int data_rank(Place place) const { return place.data / context; }
  int data_size() const { return data / context; }

  /// The ranks that differ from `rank` only along `dims`, in order. Along the replicate dimension,
  /// those are the ranks with its index in the other shard groups.
  std::vector<int> group(int rank, Dims dims) const;
  /// The dimensions that hold one version of the model.
  Dims step_dims() const {
    return local_sgd ? Dims::kShard | Dims::kPipeline | Dims::kTensor : kAllDims;
  }
  /// The ranks that hold the same parameters as `rank` and shard them with it; in order.
  std::vector<int> data_group(int rank) const;
  std::vector<int> tensor_group(int rank) const;
  /// The size of the replicate group: the data-parallel ranks of all shard groups together.
  int data_ranks(int pipeline_rank) const { return data * replicas[pipeline_rank]; }
  /// The first rank of each shard group.
  std::vector<int> leaders(int pipeline_rank, int tensor_rank) const;

  /// Orders the ranks so that mesh neighbours share a host, and tensor groups do wherever they can.
  /// Under local SGD, the ranks of a pipeline are neighbours.
  void order_by_host(const Hosts& hosts);
  /// After `order_by_host`: makes a shard group of each host, or of `most` data-parallel ranks.
  void divide_by(const Hosts& hosts);
  void divide_by(int most);
};

}  // namespace aliquot
