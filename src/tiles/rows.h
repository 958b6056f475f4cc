// Nodes that pick or put rows by an index, whose values decide what a tile reads.
#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// The least and the greatest of an integer node that has elements. Throws IndexError unless all
/// are in `allowed`, for a dimension of `size`.
Range require_indices(const NodePtr& index, Range allowed, int64_t size);

/// Like `index_select`, for a flat `index` that is within bounds.
NodePtr take_rows(const NodePtr& source, int64_t dim, const NodePtr& index);

struct Put {
  int64_t dim = 0;
  /// Flat, and within bounds.
  NodePtr index;
  NodePtr values;
  bool accumulate = false;
  /// A row that is left as it is.
  int64_t skipped = -1;
};
/// Like `index_add` or `index_copy`.
NodePtr put_rows(const NodePtr& base, const Put& put);

/// For a `source` or `values` that context-parallel ranks share. The two above call these.
NodePtr take_shared_rows(const NodePtr& source, int64_t dim, const NodePtr& index);
NodePtr put_shared_rows(const NodePtr& base, const Put& put);
/// Adds values that are split along `put.dim` to zeros of `sizes`, as a partial sum.
NodePtr sum_shared_rows(at::IntArrayRef sizes, Put put);

/// From the least of some indices to just after the greatest.
Range span_of(const at::Tensor& indices);
/// For `index`, which then picks along `dim`.
c10::List<std::optional<at::Tensor>> along(int64_t dim, const at::Tensor& indices);
/// A copy of a tile for `put_in_tile`.
at::Tensor rows_to_put_in(const at::Tensor& tile);
/// Puts in `tile`, which has `rows`, the values of those `indices` that lie there. `values` gives
/// them by a range of places in `indices`.
void put_in_tile(at::Tensor& tile, Range rows, const Put& how, const at::Tensor& indices,
                 const std::function<at::Tensor(Range)>& values);

/// The row-major positions of a mask's true elements.
NodePtr positions_in(const NodePtr& mask);

}  // namespace aliquot::tiles
