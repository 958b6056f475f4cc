#include "shard/local_shard.h"

#include <ATen/ops/cat.h>

#include "base/transformed.h"

namespace aliquot {

std::vector<int64_t> LocalShard::shape() const {
  if (!held) return {0};
  std::vector<int64_t> local = whole_shape;
  if (!split.is_whole()) local[split.dim] = split.length(tensor_rank);
  return local;
}

at::Tensor LocalShard::take(const at::Tensor& whole) const {
  if (split.is_whole()) return whole;
  const auto runs = transformed(split.ranges(tensor_rank), [&](Range range) {
    return whole.narrow(split.dim, range.begin, range.size());
  });
  if (runs.empty()) return whole.narrow(split.dim, 0, 0);
  return runs.size() == 1 ? runs.front() : at::cat(runs, split.dim);
}

at::Tensor LocalShard::join(const std::vector<at::Tensor>& parts) const {
  std::vector<int64_t> used(parts.size());
  std::vector<int64_t> local = whole_shape;
  std::vector<at::Tensor> runs;
  for (const auto& [length, rank] : split.runs) {
    if (length == 0) continue;
    local[split.dim] = split.length(rank);
    runs.push_back(parts[rank].view(local).narrow(split.dim, used[rank], length));
    used[rank] += length;
  }
  return at::cat(runs, split.dim);
}

std::vector<LocalShard> local_shards_at(const Arrangement& arrangement,
                                        const std::vector<ParameterSpec>& specs, int rank) {
  const Grid& grid = arrangement.grid;
  const Grid::Place own = grid.place(rank);
  // By pipeline rank: its shard groups' leaders, the tensor ranks of one group side by side.
  std::vector<std::vector<int>> leaders(grid.pipeline_ranks());
  for (int pipeline_rank = 0; pipeline_rank < grid.pipeline_ranks(); ++pipeline_rank) {
    for (const int leader : grid.leaders(pipeline_rank, 0)) {
      for (const int beside : grid.tensor_group(leader))
        leaders[pipeline_rank].push_back(grid.data_group(beside).front());
    }
  }
  const int own_leader = grid.data_group(rank).front();
  std::vector<LocalShard> local_shards;
  for (const ParameterSpec& spec : specs) {
    // A parameter without elements is the user's own object everywhere.
    const bool empty = spec.numel() == 0;
    const auto placement =
        empty ? ParameterPlacement{{0}} : arrangement.placements.at(local_shards.size());
    const bool whole = placement.split.is_whole();
    LocalShard shard{spec.shape, empty || placement.is_at(own.pipeline_rank), false,
                     placement.split, own.tensor};
    for (const int pipeline_rank : placement.pipeline_ranks) {
      for (const int leader : leaders[pipeline_rank]) {
        const bool replica = whole || grid.place(leader).tensor == own.tensor;
        if (replica) shard.replica_leaders.push_back(leader);
        if (grid.local_sgd && grid.shard_groups[leader] != grid.shard_groups[rank]) continue;
        if (replica) shard.step_leaders.push_back(leader);
        if (std::ssize(shard.sources) < (whole ? 1 : grid.tensor)) shard.sources.push_back(leader);
      }
    }
    shard.first = shard.replica_leaders.front() == own_leader;
    shard.counted = shard.step_leaders.front() == own_leader;
    if (empty) shard.replica_leaders = shard.step_leaders = {};
    local_shards.push_back(std::move(shard));
  }
  return local_shards;
}

Layout layout_at(const Arrangement& arrangement, std::vector<ParameterSpec> specs, int rank,
                 std::optional<int64_t> unit_bytes, Cut cut, Interconnect interconnect) {
  const std::vector<LocalShard> local_shards = local_shards_at(arrangement, specs, rank);
  for (size_t i = 0; i < specs.size(); ++i) specs[i].shape = local_shards[i].shape();
  const int ranks = static_cast<int>(arrangement.grid.data_group(rank).size());
  const int64_t bytes = unit_bytes.value_or(default_unit_bytes(specs, ranks, interconnect));
  return {specs, ranks, std::min(bytes, kMiB << 20), cut, arrangement.grid.experts};
}

}  // namespace aliquot
