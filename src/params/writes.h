#pragma once

#include "internals/arguments.h"
#include "params/sharded_params.h"

namespace aliquot {

/// An argument of an operator that is a prepared parameter, or a view of one.
struct WeightUse {
  std::shared_ptr<ShardedParams> params;
  int parameter = 0;
  at::Tensor tensor;
  bool written = false;
};

/// Makes an in-place operator act on fp32 master weights instead of their 16-bit roundings,
/// so that loading fp32 weights loses nothing and a small change is not rounded away.
class ExactWrite {
 public:
  /// Whether it can: all that the operator writes must be 16-bit weights that have masters.
  static bool applies(c10::ArrayRef<WeightUse> uses, size_t written_tensors);

  /// The written parameters must have write buffers, and `uses` must outlive this. Swaps the
  /// arguments for fp32 ones.
  ExactWrite(c10::ArrayRef<WeightUse> uses, Arguments arguments);

  /// After the operator has run: stores what it wrote, and swaps its results back.
  void finish(Arguments results);

 private:
  struct Stretch {
    const WeightUse* use;
    Range range;
    Values values = {};
    at::Tensor exact = {};
  };

  static at::Tensor keep_dropped_bits(const Stretch& stretch);

  std::map<WriteBuffer*, Stretch> stretches_;
  /// Each written argument, and its fp32 substitute.
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped_;
  bool rounded_source_ = false;
  bool tensor_source_ = false;
};

}  // namespace aliquot
