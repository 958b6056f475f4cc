// Nodes that only rearrange the elements of others.
#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// Where a tensor's elements lie in its storage.
struct Geometry {
  static Geometry of(const at::Tensor& tensor) {
    return {Shape(tensor.sizes()), Shape(tensor.strides()), tensor.storage_offset()};
  }

  Shape sizes;
  Shape strides;
  int64_t offset = 0;
};

/// The contents of a storage: `node`, laid out without gaps by `strides`.
struct Contents {
  NodePtr node;
  Shape strides;
};

/// What `as_strided` would give. Every view of a tiled tensor is read in this way, so torch's own
/// view operators need no rules.
NodePtr strided(const Contents& contents, const Geometry& view);
/// The contents after `values` has been copied into `view`. Empty if the view's elements are not
/// an evenly spaced box of any reshaping of the contents, as a diagonal's are not.
std::optional<Contents> overwritten(const Contents& contents, const Geometry& view,
                                    const NodePtr& values);

/// The same bytes as elements of `type`, as in `view_as_real`. Empty if those would straddle rows.
std::optional<Contents> reinterpreted(const Contents& contents, at::ScalarType type);

NodePtr reshape(const NodePtr& node, at::IntArrayRef sizes);
NodePtr permute(const NodePtr& node, at::IntArrayRef dims);
NodePtr expand(const NodePtr& node, at::IntArrayRef sizes);
NodePtr narrow(const NodePtr& node, int64_t dim, Range range);

/// The permutation that undoes `dims`.
Shape inverse(at::IntArrayRef dims);

}  // namespace aliquot::tiles
