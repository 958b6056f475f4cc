#include "base/grid.h"

#include <cstddef>
#include <numeric>
#include <utility>

namespace aliquot {

int Grid::size() const {
  return std::accumulate(replicas.begin(), replicas.end(), 0) * data * tensor;
}

Grid::Place Grid::place(int rank) const {
  int rest = rank / tensor;
  int position = 0;
  for (; rest >= data * replicas[position]; ++position) rest -= data * replicas[position];
  return {rest / replicas[position], position, rest % replicas[position], rank % tensor};
}

int Grid::rank(Place place) const {
  const int before = data * std::accumulate(replicas.begin(), replicas.begin() + place.position, 0);
  return (before + place.data * replicas[place.position] + place.replica) * tensor + place.tensor;
}

std::vector<int> Grid::data_group(int rank) const {
  const Place own = place(rank);
  std::vector<int> ranks(static_cast<std::size_t>(data) * replicas[own.position]);
  int next = this->rank({0, own.position, 0, own.tensor});
  for (int& each : ranks) each = std::exchange(next, next + tensor);
  return ranks;
}

std::vector<int> Grid::tensor_group(int rank) const {
  std::vector<int> ranks(tensor);
  std::iota(ranks.begin(), ranks.end(), rank - rank % tensor);
  return ranks;
}

}  // namespace aliquot
