#include "checkpoint/parts.h"

#include <cstring>

namespace aliquot {

Shape split_outermost(const LocalShard& local_shard) {
  if (local_shard.split.dim == 0) return {};
  Shape order = plain_order(local_shard.whole_shape.size());
  std::rotate(order.begin(), order.begin() + local_shard.split.dim,
              order.begin() + local_shard.split.dim + 1);
  return order;
}

std::vector<Range> ranges_in_whole(const LocalShard& local_shard, const Shape& order, Range range) {
  if (range.empty()) return {};
  if (local_shard.split.is_whole()) return {range};
  const Shape dimensions = !order.empty() ? order : plain_order(local_shard.whole_shape.size());
  int64_t inner = 1;
  for (auto dim = dimensions.rbegin(); *dim != local_shard.split.dim; ++dim) {
    inner *= local_shard.whole_shape[*dim];
  }
  const int64_t whole_row = local_shard.whole_shape[local_shard.split.dim] * inner;
  const int64_t own_row = local_shard.split.length(local_shard.tensor_rank) * inner;
  const std::vector<Range> runs = local_shard.split.ranges(local_shard.tensor_rank);
  std::vector<Range> pieces;
  for (int64_t row = range.begin / own_row; row * own_row < range.end; ++row) {
    Range own{0, row * own_row};
    for (const Range run : runs) {
      own = {own.end, own.end + run.size() * inner};
      const Range piece = intersect(own, range);
      if (piece.empty()) continue;
      pieces.push_back(piece.shifted(row * whole_row + run.begin * inner - own.begin));
    }
  }
  return pieces;
}

Source part_of(const Source& whole, const LocalShard& local_shard) {
  if (local_shard.split.is_whole()) return whole;
  const auto read = [whole, local_shard](Range range, void* out) {
    const int64_t width = whole.type.element_bytes();
    const std::vector<Range> pieces = ranges_in_whole(local_shard, whole.type.order, range);
    auto* next = static_cast<std::byte*>(out);
    std::vector<std::byte> block;
    // Short pieces are read together, with what lies between them.
    for (auto first = pieces.begin(); first != pieces.end();) {
      const int64_t start = first->begin;
      const auto last = std::find_if(first + 1, pieces.end(), [&](Range piece) {
        return (piece.end - start) * width > kSliceBytes;
      });
      if (last == first + 1) {
        whole.read(*first, std::exchange(next, next + first->size() * width));
        first = last;
        continue;
      }
      block.resize(((last - 1)->end - start) * width);
      whole.read({start, (last - 1)->end}, block.data());
      for (; first != last; next += first++->size() * width) {
        std::memcpy(next, block.data() + (first->begin - start) * width, first->size() * width);
      }
    }
  };
  return {whole.name, {whole.type.dtype, local_shard.shape(), whole.type.order}, read};
}

}  // namespace aliquot
