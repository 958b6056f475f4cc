// Parameters that several data groups hold: those tied across a pipeline's positions, those that
// all tensor-parallel ranks have whole, and all where there are islands. Their copies stay equal,
// bit for bit, because each is given the same gradient.
#pragma once

#include "shard/counterparts.h"

namespace aliquot {

class Copies {
 public:
  Copies(Shards& shards, Counterparts& counterparts)
      : shards_(shards), counterparts_(counterparts) {}

  /// Collective, once each data group has summed its gradients. Sums them over positions and
  /// averages them over tensor ranks and islands, unless they have `changed` on no rank since the
  /// last time. `settle` is called, on all of a data group's ranks, where zeros have been noted in
  /// the reducer.
  void combine(const Assembly& assembly, bool changed, const std::string& call,
               const std::function<void()>& settle);

 private:
  /// How a parameter's gradient is stored, in one group or, once combined, in all.
  struct Stored {
    int parameter = 0;
    bool wide = false;
    int sparse_dims = 0;
    double factor = 0;

    auto fields() { return std::tie(parameter, wide, sparse_dims, factor); }
  };

  std::map<int, Stored> agree(const Assembly& assembly, bool changed, const std::string& call);
  void read(const Counterparts::Run& run, const Stored& total, const at::Tensor& term);
  void measure_drift(const std::vector<int>& ranks, const std::vector<at::Tensor>& terms);
  void require_little_drift();

  Shards& shards_;
  Counterparts& counterparts_;
  /// The squares of the differences between tensor ranks' terms, and of the terms.
  at::Tensor drift_;
};

}  // namespace aliquot
