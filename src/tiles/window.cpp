#include "tiles/window.h"

#include <ATen/ops/empty_strided.h>

#include "tiles/joins.h"

namespace aliquot::tiles {
namespace {

/// The boxes of the padded input that some outputs read, and where each goes in their patch.
struct Slabs {
  std::vector<std::pair<Box, Box>> boxes;
  Shape dilation;
};

Slabs slabs_of(const Window& window, const Box& box) {
  Slabs slabs{{{box, box_of(sizes_of(box))}}, window.dilation};
  for (int64_t axis = 0; axis < window.rank(); ++axis) {
    const size_t dim = box.size() - window.rank() + axis;
    const int64_t first = box[dim].begin * window.stride[axis];
    const int64_t length = (box[dim].size() - 1) * window.stride[axis] + 1;
    const bool apart = window.dilation[axis] > length;
    if (apart) slabs.dilation[axis] = length;
    const Range slab{0, apart ? length : length + window.reach(axis) - 1};
    std::vector<std::pair<Box, Box>> more;
    for (auto [source, target] : slabs.boxes) {
      for (int64_t tap = 0; tap < (apart ? window.kernel[axis] : 1); ++tap) {
        source[dim] = slab.shifted(first + tap * window.dilation[axis]);
        target[dim] = slab.shifted(tap * length);
        more.emplace_back(source, target);
      }
    }
    slabs.boxes = std::move(more);
  }
  return slabs;
}

}  // namespace

Box Window::inputs_of(Box box) const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    Range& range = box[box.size() - rank() + axis];
    range = Range{range.begin * stride[axis], (range.end - 1) * stride[axis] + reach(axis)}.shifted(
        -padding[axis]);
  }
  return box;
}

Box Window::outputs_of(Box box, at::IntArrayRef sizes) const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    const size_t dim = box.size() - rank() + axis;
    const Range inputs = box[dim].shifted(padding[axis]);
    box[dim] = intersect({ceil_div(inputs.begin - reach(axis) + 1, stride[axis]),
                          ceil_div(inputs.end, stride[axis])},
                         {0, sizes[dim]});
  }
  return box;
}

NodePtr Window::pad(const NodePtr& input, at::IntArrayRef sizes, const at::Scalar& fill) const {
  Box box = inputs_of(box_of(sizes));
  for (int64_t dim = 0; dim < input->dim() - rank(); ++dim) box[dim] = {0, input->sizes[dim]};
  return padded(input, box, fill);
}

Regions Window::regions(const NodePtr& padded, const Box& box) const {
  Regions found;
  for (auto& [source, target] : slabs_of(*this, box).boxes) found.push_back({padded, source});
  return found;
}

Window::Patch Window::patch(const Box& box, const Tiles& tiles) const {
  const Slabs slabs = slabs_of(*this, box);
  if (slabs.boxes.size() == 1) return {tiles[0], slabs.dilation};
  const Box all = hull(slabs.boxes.front().second, slabs.boxes.back().second);
  const Shape sizes = sizes_of(all);
  const at::Tensor joined =
      at::empty_strided(sizes, strides_like(sizes, tiles[0]), tiles[0].options());
  for (size_t i = 0; i < slabs.boxes.size(); ++i)
    crop(joined, all, slabs.boxes[i].second).copy_(tiles[i]);
  return {joined, slabs.dilation};
}

}  // namespace aliquot::tiles
