#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// The sum of one term from each rank of a ContextGroup, like DTensor's Partial. A weight's
/// gradient is never all-reduced: its terms go to ZeRO's reduce-scatter, through `Sharding::term`.
class PartialSum final : public Node {
 public:
  /// `own` is this rank's alone.
  PartialSum(std::shared_ptr<ContextGroup> group, NodePtr own);

  /// Collective the first time, which must be before it is read.
  void all_reduce();
  at::Tensor compute(const Box& box, const Tiles& tiles) override;

 private:
  NodePtr own_;
  NodePtr total_;
};

}  // namespace aliquot::tiles
