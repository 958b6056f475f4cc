// Which elements of a view of a split tensor lie on this rank, and where.
//
// Whether a view can stay split is decided from whole shapes alone, so all ranks decide alike.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/holding.h"

namespace aliquot {

/// A tensor's dimensions as they lie in memory, outermost first.
using DimOrder = c10::DimVector;

DimOrder order_of(c10::IntArrayRef strides);
DimOrder contiguous_order(int64_t dims);
/// The one that torch gives the result, of `sizes`, of a pointwise operator.
DimOrder pointwise_order(c10::IntArrayRef sizes, const std::vector<at::Tensor>& operands);

/// Where a view lies in its storage.
struct Strided {
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;

  static Strided of(const at::Tensor& tensor);
  static Strided dense(c10::IntArrayRef sizes, const DimOrder& order);
  bool operator==(const Strided&) const = default;
};

/// A view's share of one rank's part, which is dense and in the order of the whole.
struct Window {
  Split split;
  Strided local;
};

/// `whole` is dense and divided by `split`. Nothing if `view` cuts across the split, or leaves a
/// rank with no element.
std::optional<Window> locate(const Strided& whole, const Split& split, const Strided& view,
                             int rank, int ranks);

/// As as_strided, from the start of a contiguous tensor, but cheaper in backward where it can be.
at::Tensor restride(const at::Tensor& contiguous, const Strided& view);

/// The length of the whole dimension.
int64_t total_length(const Split& split);
/// The same split with each element `factor` times, along `dim`.
Split stretched(const Split& split, int64_t dim, int64_t factor = 1);
/// Adds a run, as part of the last one if it can. Splits that are built so compare by meaning.
void append_run(Split& split, Split::Run run);

}  // namespace aliquot
