#include "tiles/box.h"

#include <ATen/ExpandUtils.h>
#include <numeric>

namespace aliquot::tiles {

Box box_of(at::IntArrayRef sizes) {
  Box box;
  for (const int64_t size : sizes) box.push_back({0, size});
  return box;
}

Shape sizes_of(const Box& box) {
  Shape sizes;
  for (const Range range : box) sizes.push_back(range.size());
  return sizes;
}

int64_t volume(const Box& box) {
  int64_t count = 1;
  for (const Range range : box) count *= std::max<int64_t>(range.size(), 0);
  return count;
}

Box overlap(const Box& one, const Box& other) {
  Box both = one;
  for (size_t dim = 0; dim < both.size(); ++dim) both[dim] = intersect(one[dim], other[dim]);
  return both;
}

Box hull(const Box& one, const Box& other) {
  Box both = one;
  for (size_t dim = 0; dim < both.size(); ++dim) {
    both[dim] = {std::min(one[dim].begin, other[dim].begin),
                 std::max(one[dim].end, other[dim].end)};
  }
  return both;
}

Box relative_to(Box box, const Box& outer) {
  for (size_t dim = 0; dim < box.size(); ++dim) box[dim] = box[dim].shifted(-outer[dim].begin);
  return box;
}

Shape row_major_extents(at::IntArrayRef sizes, int64_t most) {
  Shape extents(sizes);
  for (size_t dim = sizes.size(); dim-- > 0; most /= std::max<int64_t>(sizes[dim], 1))
    extents[dim] = std::max<int64_t>(std::min(sizes[dim], most), 1);
  return extents;
}

Dims dims_between(int64_t first, int64_t end) {
  Dims dims;
  for (int64_t dim = first; dim < end; ++dim) dims.set(dim);
  return dims;
}

at::Tensor crop(const at::Tensor& tile, const Box& held, const Box& wanted) {
  if (held == wanted) return tile;
  int64_t offset = tile.storage_offset();
  for (size_t dim = 0; dim < held.size(); ++dim)
    offset += (wanted[dim].begin - held[dim].begin) * tile.strides()[dim];
  return tile.as_strided(sizes_of(wanted), tile.strides(), offset);
}

Shape memory_order(at::IntArrayRef strides) {
  Shape order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return strides[dim]; });
  return order;
}

Shape dense_strides(at::IntArrayRef sizes, at::IntArrayRef order) {
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    strides[order[place]] = stride;
    stride *= std::max<int64_t>(sizes[order[place]], 1);
  }
  return strides;
}

Shape row_major_strides(at::IntArrayRef sizes) {
  return dense_strides(sizes, memory_order(Shape(sizes.size())));
}

Shape strides_like(at::IntArrayRef sizes, const at::Tensor& like) {
  if (like.is_contiguous()) return row_major_strides(sizes);
  if (std::ranges::count(like.strides(), 0) > 0)
    return dense_strides(sizes,
                         memory_order(at::infer_dense_strides(like.sizes(), like.strides())));
  return dense_strides(sizes, memory_order(like.strides()));
}

Shape strides_in(at::MemoryFormat format, at::IntArrayRef sizes) {
  if (format == at::MemoryFormat::ChannelsLast)
    return Shape(c10::get_channels_last_strides_2d(sizes));
  if (format == at::MemoryFormat::ChannelsLast3d)
    return Shape(c10::get_channels_last_strides_3d(sizes));
  return row_major_strides(sizes);
}

TileGrid::TileGrid(const Box& box, at::IntArrayRef extents) : cuts_(box.size()) {
  for (size_t dim = 0; dim < box.size(); ++dim) {
    for (int64_t cut = box[dim].begin; cut < box[dim].end; cut += extents[dim])
      cuts_[dim].push_back(cut);
    cuts_[dim].push_back(box[dim].end);
  }
}

int64_t TileGrid::count() const {
  int64_t tiles = 1;
  for (size_t dim = 0; dim < cuts_.size(); ++dim) tiles *= count(dim);
  return tiles;
}

Box TileGrid::tile(int64_t number) const {
  Box box(cuts_.size());
  for (size_t dim = cuts_.size(); dim-- > 0; number /= count(dim)) {
    const int64_t position = number % count(dim);
    box[dim] = {cuts_[dim][position], cuts_[dim][position + 1]};
  }
  return box;
}

Box TileGrid::positions(const Box& box) const {
  Box found;
  for (size_t dim = 0; dim < cuts_.size(); ++dim) {
    const std::vector<int64_t>& cuts = cuts_[dim];
    found.push_back({std::ranges::upper_bound(cuts, box[dim].begin) - cuts.begin() - 1,
                     std::ranges::lower_bound(cuts, box[dim].end) - cuts.begin()});
  }
  return found;
}

std::vector<int64_t> TileGrid::touching(const Box& box) const {
  std::vector<int64_t> numbers{0};
  const Box touched = positions(box);
  for (size_t dim = 0; dim < cuts_.size(); ++dim) {
    std::vector<int64_t> longer;
    for (const int64_t number : numbers) {
      for (int64_t position = touched[dim].begin; position < touched[dim].end; ++position)
        longer.push_back(number * count(dim) + position);
    }
    numbers = std::move(longer);
  }
  return numbers;
}

Box TileGrid::cover(const Box& box) const {
  Box covering = positions(box);
  for (size_t dim = 0; dim < cuts_.size(); ++dim)
    covering[dim] = {cuts_[dim][covering[dim].begin], cuts_[dim][covering[dim].end]};
  return covering;
}

TileGrid TileGrid::cut_at(size_t dim, std::vector<int64_t> cuts) const {
  TileGrid grid = *this;
  grid.cuts_[dim] = std::move(cuts);
  return grid;
}

TileGrid TileGrid::refined(size_t dim, int64_t extent) const {
  std::vector<std::vector<int64_t>> cuts = cuts_;
  cuts[dim].resize(1);
  for (int64_t position = 0; position < count(dim); ++position) {
    for (const Range piece : split({cuts_[dim][position], cuts_[dim][position + 1]}, extent))
      cuts[dim].push_back(piece.end);
  }
  return TileGrid(std::move(cuts));
}

}  // namespace aliquot::tiles
