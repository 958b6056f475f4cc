// Where each rank stands among the data, pipeline and tensor axes. A missing axis has one place.
#pragma once

#include <tuple>
#include <vector>

#include "base/hosts.h"

namespace aliquot {

/// Seats count through the tensor axis fastest and the pipeline slowest, so that the ranks that
/// talk most are neighbours.
struct Grid {
  struct Place {
    /// Which pipeline. All its ranks are given the same batches.
    int data = 0;
    /// Where in it. A position runs one stage, or several if they are interleaved.
    int position = 0;
    /// Which of the copies of that position, which take the micro-batches in turn.
    int replica = 0;
    int tensor = 0;

    bool operator==(const Place&) const = default;
  };

  int data = 1;
  /// By position.
  std::vector<int> replicas = {1};
  int tensor = 1;
  /// The rank in each seat, and each rank's seat. Empty where those are the same.
  std::vector<int> seated = {};
  std::vector<int> seats = {};
  /// By rank. Each *island* of a position has a copy of its state, which only it shards. Empty
  /// where every position is one.
  std::vector<int> islands = {};
  /// The islands step apart, and their copies differ until they are averaged.
  bool apart = false;

  auto fields() { return std::tie(data, replicas, tensor, seated, seats, islands, apart); }

  int positions() const { return static_cast<int>(replicas.size()); }
  int size() const;
  Place place(int rank) const;
  int rank(Place place) const;

  /// The ranks that hold the same parameters as `rank` and shard them with it; in order.
  std::vector<int> data_group(int rank) const;
  std::vector<int> tensor_group(int rank) const;
  /// Those of a data group and of its like on the other islands.
  int data_ranks(int position) const { return data * replicas[position]; }
  /// The first rank of each island's data group.
  std::vector<int> leaders(int position, int tensor_rank) const;

  /// Seats the ranks so that neighbours share a host, and tensor groups do wherever they can.
  void seat_by(const Hosts& hosts);
  /// After that: makes an island of each host, or of every `most` data-parallel ranks.
  void divide_by(const Hosts& hosts);
  void divide_by(int most);
};

}  // namespace aliquot
