// Parameters that several data groups hold: those tied across a pipeline's positions, and those
// that all tensor-parallel ranks have whole. Their copies stay equal, bit for bit, because each is
// given the same gradient.
#pragma once

#include "shard/shards.h"

namespace aliquot {

class Copies {
 public:
  /// `layout_of` gives the layout of the data group that has that leader.
  Copies(Shards& shards, const std::function<Layout(int leader)>& layout_of);

  /// Collective, once each data group has summed its gradients. Sums them over positions and
  /// averages them over tensor ranks, unless they have `changed` on no rank since the last time.
  /// `settle` is called, on all of a data group's ranks, where zeros have been noted in the
  /// reducer.
  void combine(const Assembly& assembly, bool changed, const std::string& call,
               const std::function<void()>& settle);

 private:
  /// Elements of one parameter, which one rank of each group owns.
  struct Run {
    int parameter = 0;
    int span = 0;
    Range range;
  };
  /// Runs that the same ranks own. All ranks order batches alike, by their first runs.
  struct Batch {
    std::string key;
    std::vector<int> ranks;
    std::vector<Run> runs = {};
    int64_t size = 0;
  };
  /// How a parameter's gradient is stored, in one group or, once combined, in all.
  struct Stored {
    int parameter = 0;
    bool wide = false;
    int sparse_dims = 0;
    double factor = 0;

    auto fields() { return std::tie(parameter, wide, sparse_dims, factor); }
  };

  std::map<int, Stored> agree(const Assembly& assembly, bool changed, const std::string& call);
  at::Tensor pack(const std::vector<Run>& runs, const std::map<int, Stored>& totals);
  void exchange(const Batch& batch, const std::map<int, Stored>& totals,
                std::map<int, std::optional<double>>& squares);

  void require_little_drift();

  Shards& shards_;
  /// The squares of the differences between tensor ranks' terms, and of the terms.
  at::Tensor drift_;
  /// Whether any rank has a copy.
  bool any_ = false;
  std::vector<Batch> batches_;
};

}  // namespace aliquot
