// Which elements of a view of a sharded tensor lie on this rank, and where.
//
// Whether a view can stay sharded is decided from global shapes alone, so all ranks decide alike.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/placement.h"

namespace aliquot {

/// A tensor's dimensions as they lie in memory, outermost first.
using DimOrder = c10::DimVector;

DimOrder order_of(c10::IntArrayRef strides);
DimOrder contiguous_order(int64_t dims);
/// The dimension order that torch gives a pointwise operator's result of shape `sizes`.
DimOrder pointwise_order(c10::IntArrayRef sizes, const std::vector<at::Tensor>& operands);

/// Where a view lies in its storage.
struct Geometry {
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;

  static Geometry dense(c10::IntArrayRef sizes, const DimOrder& order);
  auto fields() { return std::tie(sizes, strides, offset); }
  bool operator==(const Geometry&) const = default;
};

Geometry geometry_of(const at::Tensor& tensor);

/// How a view is sharded, and where it lies in a dense local shard in the full tensor's order.
struct Window {
  Split split;
  Geometry local;
};

/// Finds `view` in the shard of `rank`, where `whole` is dense and sharded by `split`. Nothing if
/// `view` cuts across the shards, or leaves a rank with no element.
std::optional<Window> locate(const Geometry& whole, const Split& split, const Geometry& view,
                             int rank, int ranks);

/// Like as_strided from the start of a contiguous tensor, but cheaper in backward where it can be.
at::Tensor restride(const at::Tensor& contiguous, const Geometry& view);

}  // namespace aliquot
