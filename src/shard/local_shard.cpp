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
  runs.reserve(split.runs.size());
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
  // By pipeline rank and tensor rank.
  std::vector<std::vector<std::vector<int>>> leaders(grid.pipeline_ranks());
  for (int pipeline_rank = 0; pipeline_rank < grid.pipeline_ranks(); ++pipeline_rank) {
    leaders[pipeline_rank].reserve(grid.tensor);
    for (int tensor = 0; tensor < grid.tensor; ++tensor) {
      leaders[pipeline_rank].push_back(grid.leaders(pipeline_rank, tensor));
    }
  }
  const int own_leader = grid.data_group(rank).front();
  std::vector<LocalShard> local_shards;
  local_shards.reserve(specs.size());
  for (const ParameterSpec& spec : specs) {
    ParameterPlacement placement = arrangement.placements.at(local_shards.size());
    // A parameter without elements is the user's own object everywhere.
    if (spec.numel() == 0) placement = ParameterPlacement{{own.pipeline_rank}};
    LocalShard local_shard{
        spec.shape, placement.is_at(own.pipeline_rank), false, placement.split, own.tensor, {}, {}};
    for (int tensor = 0; tensor < (placement.split.is_whole() ? 1 : grid.tensor); ++tensor) {
      local_shard.sources.push_back(
          leaders[spec.numel() == 0 ? 0 : placement.pipeline_ranks.at(0)][tensor].front());
    }
    for (const int pipeline_rank : placement.pipeline_ranks) {
      for (size_t shard_group = 0; shard_group < leaders[pipeline_rank].front().size();
           ++shard_group) {
        for (int tensor = 0; tensor < grid.tensor && spec.numel() > 0; ++tensor) {
          if (!placement.split.is_whole() && tensor != own.tensor) continue;
          local_shard.replica_leaders.push_back(leaders[pipeline_rank][tensor][shard_group]);
        }
      }
    }
    local_shard.first = std::ranges::count(local_shard.sources, own_leader) > 0;
    local_shard.counted = local_shard.first || grid.local_sgd;
    local_shards.push_back(std::move(local_shard));
  }
  return local_shards;
}

Layout layout_at(const Arrangement& arrangement, std::vector<ParameterSpec> specs, int rank,
                 std::optional<int64_t> unit_bytes, Cut cut, bool accelerator) {
  const std::vector<LocalShard> local_shards = local_shards_at(arrangement, specs, rank);
  for (size_t i = 0; i < specs.size(); ++i) specs[i].shape = local_shards[i].shape();
  const int ranks = static_cast<int>(arrangement.grid.data_group(rank).size());
  const int64_t bytes = unit_bytes.value_or(default_unit_bytes(specs, ranks, accelerator));
  return {specs, ranks, std::min(bytes, kMiB << 20), cut};
}

}  // namespace aliquot
