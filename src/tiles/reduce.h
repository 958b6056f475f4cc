#pragma once

#include "tiles/sweep.h"

namespace aliquot::tiles {

/// A loop over a domain that adds up partial results along some of its dimensions, in a fixed
/// order. Sums, statistics, losses and weight gradients are all of this kind.
struct Reduction {
  using Step = std::function<void(Tiles& totals, const Box&, const Tiles&)>;

  Shape domain;
  Dims reduced;
  /// Its inputs and regions say what a box of the domain reads; `whole` and `scratch` apply too.
  Recipe reads;
  /// Of the results, which have the domain's sizes, but 1 along the reduced dimensions.
  at::TensorOptions options;
  int results = 1;
  /// Adds a box's share to `totals`, which is empty at first.
  Step step = nullptr;

  /// Joins another rank's totals to `totals`, which are not empty. Null if they are sums.
  std::function<void(Tiles& totals, const Tiles& others)> merge = nullptr;

  Sweep sweep() const;
};

/// A reduction of broadcast inputs, which still needs its step.
Reduction reduction_of(const std::vector<NodePtr>& inputs, Dims dims, int results, double scratch);

/// Collective. A stored node for each result, or a partial sum.
std::vector<NodePtr> reduce(const Reduction& reduction);

/// A step that joins each box's own totals by the reduction's `merge`.
Reduction::Step merging(const Reduction& reduction,
                        std::function<Tiles(const Box&, const Tiles&)> totals_of);
/// A step that adds `shares` to `totals`, in the wide type.
void add_to(Tiles& totals, const Tiles& shares);
/// The type that sums of `type` are kept in.
at::ScalarType wide_type(at::ScalarType type);
/// Like `sum` with `keepdim`, in fp32 at least. With no dimension it sums nothing.
at::Tensor sum_over(const at::Tensor& tile, Dims dims);
Shape listed(Dims dims);

/// The sums over `dims` of each of the `count` tensors that `terms` makes of broadcast `inputs`.
std::vector<NodePtr> sums(const std::vector<NodePtr>& inputs, Dims dims, int count,
                          const std::function<Tiles(const Tiles&)>& terms);
/// The mean of `node` over `dims`, and the sum of the squared distances from that.
std::vector<NodePtr> moments(const NodePtr& node, Dims dims);
/// The greatest element over `dims`, or 0 if that is infinite, and the sum of the exponentials of
/// the distances from it.
std::vector<NodePtr> exponentials(const NodePtr& node, Dims dims);
/// How many elements of `sizes` each result of a reduction over `dims` is of.
int64_t count_over(at::IntArrayRef sizes, Dims dims);

}  // namespace aliquot::tiles
