// Where each rank stands among the data, pipeline and tensor axes. A missing axis has one place.
#pragma once

#include <tuple>
#include <vector>

namespace aliquot {

/// Ranks count through the tensor axis fastest and the pipeline slowest, so that the ranks that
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

  auto fields() { return std::tie(data, replicas, tensor); }

  int positions() const { return static_cast<int>(replicas.size()); }
  int size() const;
  Place place(int rank) const;
  int rank(Place place) const;

  /// The ranks that hold the same parameters as `rank`, and so shard them; in order.
  std::vector<int> data_group(int rank) const;
  std::vector<int> tensor_group(int rank) const;
};

}  // namespace aliquot
