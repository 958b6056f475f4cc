#include "base/grid.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <set>

namespace aliquot {
namespace {

/// The rank that is number `index` of those at one pipeline rank and tensor rank.
int data_rank_at(const Grid& grid, int position, int tensor, int index) {
  const int replicas = grid.replicas[position];
  return grid.rank({index / replicas, position, index % replicas, tensor});
}

/// `group_of` is given the first rank of each tensor group, and its data-parallel index.
void assign_shard_groups(Grid& grid, const std::function<int(int rank, int index)>& group_of) {
  grid.islands.resize(grid.size());
  bool several = false;
  for (int position = 0; position < grid.positions(); ++position) {
    for (int index = 0; index < grid.data_ranks(position); ++index) {
      const int first = data_rank_at(grid, position, 0, index);
      for (const int rank : grid.tensor_group(first)) grid.islands[rank] = group_of(first, index);
      several = several || grid.islands[first] != grid.islands[data_rank_at(grid, position, 0, 0)];
    }
  }
  if (!several) grid.islands.clear();
}

}  // namespace

int Grid::size() const {
  return std::accumulate(replicas.begin(), replicas.end(), 0) * data * tensor;
}

Grid::Place Grid::place(int rank) const {
  const int index = seats.empty() ? rank : seats[rank];
  int rest = index / tensor;
  int position = 0;
  for (; rest >= data_ranks(position); ++position) rest -= data_ranks(position);
  return {rest / replicas[position], position, rest % replicas[position], index % tensor};
}

int Grid::rank(Place place) const {
  const int before = data * std::accumulate(replicas.begin(), replicas.begin() + place.position, 0);
  const int index =
      (before + place.data * replicas[place.position] + place.replica) * tensor + place.tensor;
  return seated.empty() ? index : seated[index];
}

std::vector<int> Grid::data_group(int rank) const {
  const Place own = place(rank);
  std::vector<int> ranks;
  for (int index = 0; index < data_ranks(own.position); ++index) {
    const int other = data_rank_at(*this, own.position, own.tensor, index);
    if (islands.empty() || islands[other] == islands[rank]) ranks.push_back(other);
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

std::vector<int> Grid::leaders(int position, int tensor_rank) const {
  std::vector<int> found;
  std::set<int> seen;
  for (int index = 0; index < data_ranks(position); ++index) {
    const int rank = data_rank_at(*this, position, tensor_rank, index);
    if (seen.insert(islands.empty() ? 0 : islands[rank]).second) {
      found.push_back(data_group(rank).front());
    }
  }
  return found;
}

void Grid::seat_by(const Hosts& hosts) {
  // With one axis, a rank's coordinate is its number, as users expect.
  if (hosts.count() == 1 || (positions() == 1 && (tensor == 1 || tensor == size()))) return;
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
  seats.resize(size());
  for (const std::vector<int>& group : groups) {
    for (const int rank : group) {
      seats[rank] = static_cast<int>(seated.size());
      seated.push_back(rank);
    }
  }
}

void Grid::divide_by(const Hosts& hosts) {
  assign_shard_groups(*this, [&](int rank, int) { return hosts.of(rank); });
}

void Grid::divide_by(int most) {
  assign_shard_groups(*this, [&](int, int index) { return index / most; });
}

}  // namespace aliquot
