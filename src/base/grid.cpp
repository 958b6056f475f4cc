#include "base/grid.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <numeric>
#include <set>

namespace aliquot {
namespace {

/// The rank that is number `index` of those at one pipeline rank and tensor rank.
int data_rank_at(const Grid& grid, int pipeline_rank, int tensor, int index) {
  const int replicas = grid.replicas[pipeline_rank];
  return grid.rank({index / replicas, pipeline_rank, index % replicas, tensor});
}

/// `group_of` is given the first rank of each tensor group, and its data-parallel index.
void assign_shard_groups(Grid& grid, const std::function<int(int rank, int index)>& group_of) {
  grid.shard_groups.resize(grid.size());
  bool several = false;
  for (int pipeline_rank = 0; pipeline_rank < grid.pipeline_ranks(); ++pipeline_rank) {
    for (int index = 0; index < grid.data_ranks(pipeline_rank); ++index) {
      const int first = data_rank_at(grid, pipeline_rank, 0, index);
      for (const int rank : grid.tensor_group(first))
        grid.shard_groups[rank] = group_of(first, index);
      several = several || grid.shard_groups[first] !=
                               grid.shard_groups[data_rank_at(grid, pipeline_rank, 0, 0)];
    }
  }
  if (!several) grid.shard_groups.clear();
}

std::vector<int> context_group(const Grid& grid, int rank) {
  Grid::Place at = grid.place(rank);
  const int first = grid.data_rank(at) * grid.context;
  std::vector<int> ranks;
  for (at.data = first; at.data < first + grid.context; ++at.data) ranks.push_back(grid.rank(at));
  std::ranges::sort(ranks);
  return ranks;
}

std::vector<int> expert_group(const Grid& grid, int rank) {
  const std::vector<int> ranks = grid.data_group(rank);
  const auto own = std::ranges::find(ranks, rank);
  const auto first = own - (own - ranks.begin()) % grid.experts;
  return {first, first + grid.experts};
}

}  // namespace

int Grid::size() const {
  return std::accumulate(replicas.begin(), replicas.end(), 0) * data * tensor;
}

Grid::Place Grid::place(int rank) const {
  const int index = index_by_rank.empty() ? rank : index_by_rank[rank];
  int rest = index / tensor;
  int pipeline_rank = 0;
  for (; rest >= data_ranks(pipeline_rank); ++pipeline_rank) rest -= data_ranks(pipeline_rank);
  return {rest / replicas[pipeline_rank], pipeline_rank, rest % replicas[pipeline_rank],
          index % tensor};
}

int Grid::rank(Place place) const {
  const int before =
      data * std::accumulate(replicas.begin(), replicas.begin() + place.pipeline_rank, 0);
  const int index =
      (before + place.data * replicas[place.pipeline_rank] + place.replica) * tensor + place.tensor;
  return rank_by_index.empty() ? index : rank_by_index[index];
}

std::vector<int> Grid::data_group(int rank) const {
  const Place own = place(rank);
  std::vector<int> ranks;
  for (int index = 0; index < data_ranks(own.pipeline_rank); ++index) {
    const int other = data_rank_at(*this, own.pipeline_rank, own.tensor, index);
    if (shard_groups.empty() || shard_groups[other] == shard_groups[rank]) ranks.push_back(other);
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::vector<int> Grid::tensor_group(int rank) const {
  std::vector<int> ranks(tensor);
  Place other = place(rank);
  for (other.tensor = 0; other.tensor < tensor; ++other.tensor) {
    ranks[other.tensor] = this->rank(other);
  }
  return ranks;
}

std::vector<int> Grid::group(int rank, Dims dims) const {
  if (dims == Dims::kContext) return context_group(*this, rank);
  if (dims == Dims::kExpert) return expert_group(*this, rank);
  using Coordinates = std::array<int, 4>;
  constexpr std::array kDims{Dims::kReplicate, Dims::kShard, Dims::kPipeline, Dims::kTensor};
  std::map<Coordinates, int> sizes;
  std::vector<Coordinates> all(size());
  for (int each = 0; each < size(); ++each) {
    const Place at = place(each);
    all[each] = {shard_groups.empty() ? 0 : shard_groups[each], 0, at.pipeline_rank, at.tensor};
    const bool across_replicas = (dims | kDataDims) == (dims | Dims::kShard);
    all[each][1] =
        across_replicas ? sizes[all[each]]++ : at.data * replicas[at.pipeline_rank] + at.replica;
    for (size_t dim = 0; dim < kDims.size(); ++dim) {
      if ((dims | kDims.at(dim)) == dims) all[each].at(dim) = 0;
    }
  }
  std::vector<int> ranks;
  for (int each = 0; each < size(); ++each) {
    if (all[each] == all[rank]) ranks.push_back(each);
  }
  return ranks;
}

std::vector<int> Grid::leaders(int pipeline_rank, int tensor_rank) const {
  std::vector<int> found;
  std::set<int> seen;
  for (int index = 0; index < data_ranks(pipeline_rank); ++index) {
    const int rank = data_rank_at(*this, pipeline_rank, tensor_rank, index);
    if (seen.insert(shard_groups.empty() ? 0 : shard_groups[rank]).second) {
      found.push_back(data_group(rank).front());
    }
  }
  return found;
}

void Grid::order_by_host(const Hosts& hosts) {
  // With one axis, a rank's coordinate is its number, as users expect.
  if (hosts.count() == 1 || (pipeline_ranks() == 1 && (tensor == 1 || tensor == size()))) return;
  std::vector<std::vector<int>> groups;
  std::vector<int> spare;
  for (int host = 0; host < hosts.count(); ++host) {
    const std::vector<int>& ranks = hosts.members(host);
    auto next = ranks.begin();
    for (; ranks.end() - next >= tensor; next += tensor) groups.emplace_back(next, next + tensor);
    spare.insert(spare.end(), next, ranks.end());
  }
  for (auto next = spare.begin(); next != spare.end(); next += tensor) {
    std::ranges::sort(groups.emplace_back(next, next + tensor));
  }
  std::ranges::sort(groups, {}, [&](const std::vector<int>& group) {
    return std::pair(hosts.of(group.front()), group.front());
  });
  std::vector<int> indices(size());
  std::iota(indices.begin(), indices.end(), 0);
  if (local_sgd)
    std::ranges::stable_sort(indices, {}, [&](int index) { return place(index).data; });
  index_by_rank = rank_by_index = indices;
  auto index = indices.begin();
  for (const std::vector<int>& group : groups) {
    for (const int rank : group) {
      index_by_rank[rank] = *index;
      rank_by_index[*index++] = rank;
    }
  }
}

void Grid::divide_by(const Hosts& hosts) {
  assign_shard_groups(*this, [&](int first, int) {
    return hosts.of(local_sgd ? rank({.data = place(first).data}) : first);
  });
}

void Grid::divide_by(int most) {
  assign_shard_groups(
      *this, [&](int first, int index) { return (local_sgd ? place(first).data : index) / most; });
}

}  // namespace aliquot
