// The geometry of tiles: boxes of elements, and grids that cut a box into tiles.
#pragma once

#include <ATen/core/Tensor.h>

#include <bitset>

#include "base/sizes.h"

namespace aliquot::tiles {

using Shape = c10::DimVector;
/// A range of indices in each dimension.
using Box = c10::SmallVector<Range, 5>;
/// Bit N stands for dimension N.
using Dims = std::bitset<64>;

Box box_of(at::IntArrayRef sizes);
Shape sizes_of(const Box& box);
int64_t volume(const Box& box);
Box overlap(const Box& one, const Box& other);
/// The smallest box that holds both.
Box hull(const Box& one, const Box& other);
/// `box` as it is counted from the start of `outer`.
Box relative_to(Box box, const Box& outer);
/// The extents of tiles of at most `most` elements, each of them one piece of a row-major tensor.
Shape row_major_extents(at::IntArrayRef sizes, int64_t most);
/// The dimensions from `first` to before `end`.
Dims dims_between(int64_t first, int64_t end);

/// The view of the elements in `wanted`, of a `tile` that holds those in `held`.
at::Tensor crop(const at::Tensor& tile, const Box& held, const Box& wanted);

/// The dimensions from the one with the largest stride to that with the smallest.
Shape memory_order(at::IntArrayRef strides);
/// The strides of a tensor without gaps whose dimensions lie in memory in `order`.
Shape dense_strides(at::IntArrayRef sizes, at::IntArrayRef order);
Shape row_major_strides(at::IntArrayRef sizes);
/// The strides of a tensor of `sizes` that is laid out as `like` is.
Shape strides_like(at::IntArrayRef sizes, const at::Tensor& like);

Shape strides_in(at::MemoryFormat format, at::IntArrayRef sizes);
/// Channels-last if `like` is, and otherwise row-major, as most of torch's kernels choose.
inline Shape suggested_strides(at::IntArrayRef sizes, const at::Tensor& like) {
  return strides_in(like.suggest_memory_format(), sizes);
}

inline int64_t floor_div(int64_t value, int64_t by) {
  return value / by - (value % by < 0 ? 1 : 0);
}
inline int64_t ceil_div(int64_t value, int64_t by) {
  return floor_div(value + by - 1, by);
}

/// Cuts a box into tiles, which are numbered in row-major order.
class TileGrid {
 public:
  /// By dimension: where each tile begins, and then where the last one ends.
  explicit TileGrid(std::vector<std::vector<int64_t>> cuts) : cuts_(std::move(cuts)) {}
  /// Tiles of `extents`, but for the last in each dimension, which may be smaller.
  TileGrid(const Box& box, at::IntArrayRef extents);

  int64_t count() const;
  int64_t count(size_t dim) const { return std::ssize(cuts_[dim]) - 1; }
  Box tile(int64_t number) const;
  /// The tiles that have an element in `box`, in order.
  std::vector<int64_t> touching(const Box& box) const;
  /// The smallest box of whole tiles that holds `box`.
  Box cover(const Box& box) const;
  /// The same grid with other `cuts` along `dim`.
  TileGrid cut_at(size_t dim, std::vector<int64_t> cuts) const;
  /// The same grid with each tile cut again along `dim`, into pieces of at most `extent`.
  TileGrid refined(size_t dim, int64_t extent) const;

 private:
  /// By dimension: the positions in the grid of the tiles that touch `box`.
  Box positions(const Box& box) const;

  std::vector<std::vector<int64_t>> cuts_;
};

}  // namespace aliquot::tiles
