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

/// The row-major positions of a mask's true elements.
NodePtr positions_in(const NodePtr& mask);

}  // namespace aliquot::tiles
