#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// The sliding window of a convolution or a pooling, over the last dimensions of a tensor.
struct Window {
  /// What a tile of the output is computed from, with no padding.
  struct Patch {
    at::Tensor input;
    Shape dilation;
  };

  int64_t rank() const { return std::ssize(kernel); }
  /// From the first element that one output reads to the last.
  int64_t reach(int64_t axis) const { return dilation[axis] * (kernel[axis] - 1) + 1; }

  /// The box of the input, which may pass its edges, from the first element that the outputs in
  /// `box` read to the last. The leading dimensions stay as they are.
  Box inputs_of(Box box) const;
  /// The box of an output of `sizes` that reads any of the inputs in `box`. It may be empty.
  Box outputs_of(Box box, at::IntArrayRef sizes) const;

  /// `input` with `fill` around it, as far as an output of `sizes` reads.
  NodePtr pad(const NodePtr& input, at::IntArrayRef sizes, const at::Scalar& fill) const;
  /// What the outputs in `box` read of the result of `pad`: a tile with its halo, or separate slabs
  /// where the dilation is larger than the tile.
  Regions regions(const NodePtr& padded, const Box& box) const;
  /// Joins the tiles of `regions`, which come first in `tiles`.
  Patch patch(const Box& box, const Tiles& tiles) const;

  Shape kernel;
  Shape stride;
  Shape dilation;
  /// Before the first element. It may be negative.
  Shape padding;
};

}  // namespace aliquot::tiles
