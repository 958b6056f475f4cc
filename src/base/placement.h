// Which ranks hold which part of each parameter, before ZeRO shards that part.
#pragma once

#include <algorithm>

#include "base/grid.h"
#include "base/sizes.h"

namespace aliquot {

/// How one dimension of a tensor is divided among the ranks of an axis. A rank's local shard
/// is its runs, end to end.
struct Split {
  struct Run {
    int64_t length = 0;
    int rank = 0;

    bool operator==(const Run&) const = default;
  };

  int dim = 0;
  /// The runs cover the dimension, in order. Empty if every rank has the whole tensor.
  std::vector<Run> runs = {};

  auto fields() { return std::tie(dim, runs); }
  bool operator==(const Split&) const = default;
  bool is_whole() const { return runs.empty(); }

  std::vector<Range> ranges(int rank) const {
    std::vector<Range> found;
    int64_t begin = 0;
    for (const Run& run : runs) {
      if (run.rank == rank) found.push_back({begin, begin + run.length});
      begin += run.length;
    }
    return found;
  }

  int64_t length(int rank) const {
    int64_t total = 0;
    for (const Run& run : runs) total += run.rank == rank ? run.length : 0;
    return total;
  }
};

/// The global length of the sharded dimension.
inline int64_t total_length(const Split& split) {
  int64_t total = 0;
  for (const Split::Run& run : split.runs) total += run.length;
  return total;
}

/// `split` moved to `dim`, with each run `factor` times as long.
inline Split stretched(const Split& split, int64_t dim, int64_t factor = 1) {
  Split result{static_cast<int>(dim), split.runs};
  for (Split::Run& run : result.runs) run.length *= factor;
  return result;
}

/// Appends `run`, merged with the last run if it can be, so that equal shardings compare equal.
inline void append_run(Split& split, Split::Run run) {
  if (split.runs.empty() || split.runs.back().rank != run.rank) return split.runs.push_back(run);
  split.runs.back().length += run.length;
}

struct ParameterPlacement {
  /// The pipeline ranks that keep the parameter, in order: several if it is tied between stages.
  std::vector<int> pipeline_ranks = {0};
  Split split = {};

  auto fields() { return std::tie(pipeline_ranks, split); }
  bool is_at(int pipeline_rank) const {
    return std::binary_search(pipeline_ranks.begin(), pipeline_ranks.end(), pipeline_rank);
  }
};

/// The mesh and every parameter's placement on it. All ranks compute the same one.
struct Arrangement {
  Grid grid;
  /// By parameter.
  std::vector<ParameterPlacement> placements;

  auto fields() { return std::tie(grid, placements); }
};

}  // namespace aliquot
