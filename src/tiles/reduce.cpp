#include "tiles/reduce.h"

#include <ATen/ops/stack.h>

#include "tiles/stored.h"
#include "tiles/views.h"

namespace aliquot::tiles {

Reduction reduction_of(const std::vector<NodePtr>& inputs, Dims dims, int results, double scratch) {
  const Shape sizes = broadcast_sizes(inputs);
  Reduction reduction{sizes, dims, broadcasting(inputs, sizes),
                      inputs[0]->options.dtype(wide_type(inputs[0]->type())), results};
  reduction.reads.scratch = scratch;
  return reduction;
}

Shape listed(Dims dims) {
  Shape list;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dims[dim]) list.push_back(static_cast<int64_t>(dim));
  }
  return list;
}

int64_t count_over(at::IntArrayRef sizes, Dims dims) {
  int64_t count = 1;
  for (const int64_t dim : listed(dims)) count *= sizes[dim];
  return count;
}

at::ScalarType wide_type(at::ScalarType type) {
  if (c10::isComplexType(type)) return at::kComplexDouble;
  return c10::isFloatingType(type) ? at::kDouble : at::kLong;
}

at::Tensor sum_over(const at::Tensor& tile, Dims dims) {
  const bool integral = c10::isIntegralType(tile.scalar_type(), true);
  const at::ScalarType type = integral ? at::kLong : math_type(tile.scalar_type());
  return dims.none() ? tile.to(type) : tile.sum(listed(dims), true, type);
}

void add_to(Tiles& totals, const Tiles& shares) {
  for (size_t i = 0; i < shares.size(); ++i) {
    if (i < totals.size()) {
      totals[i].add_(shares[i]);
    } else {
      totals.push_back(shares[i].to(wide_type(shares[i].scalar_type()), false, /*copy=*/true));
    }
  }
}

Sweep Reduction::sweep() const {
  const auto own_bytes = [reduced = reduced, reads = reads,
                          each =
                              results * static_cast<int64_t>(options.dtype().itemsize())](Box box) {
    double read = 0;
    for (const Region& region : reads.regions(box))
      read += static_cast<double>(region.node->bytes(region.box));
    for (const int64_t dim : listed(reduced)) box[dim] = {0, 1};
    return static_cast<int64_t>(reads.scratch * read) + 2 * each * volume(box);
  };
  return {box_of(domain), reads.regions, own_bytes, reads.whole};
}

std::vector<NodePtr> reduce(const Reduction& reduction) {
  const Sweep sweep = reduction.sweep();
  const Shape extents = sweep.choose_extents();
  Shape sizes = reduction.domain;
  Shape own_extents = extents;
  for (const int64_t dim : listed(reduction.reduced)) sizes[dim] = own_extents[dim] = 1;
  const Shape each = sizes;
  // The results are stored as one node, along a new first dimension.
  sizes.insert(sizes.begin(), reduction.results);
  own_extents.insert(own_extents.begin(), reduction.results);
  const auto domain_of = [all = sweep.domain, reduced = reduction.reduced](const Box& tile) {
    Box box(tile.begin() + 1, tile.end());
    for (const int64_t dim : listed(reduced)) box[dim] = all[dim];
    return box;
  };
  const auto fill = [=, step = reduction.step](const Box& tile) {
    Tiles totals;
    sweep.run(TileGrid(domain_of(tile), extents),
              [&](const Box& box, const Tiles& tiles) { step(totals, box, tiles); });
    return (totals.size() == 1 ? totals[0].unsqueeze(0) : at::stack(totals)).expand(sizes_of(tile));
  };
  const auto first_regions = [=](const Box& tile) {
    return sweep.regions(TileGrid(domain_of(tile), extents).tile(0));
  };
  const NodePtr all =
      std::make_shared<StoredNode>(sizes, reduction.options, TileGrid(box_of(sizes), own_extents),
                                   StoredNode::Source{reduction.reads.inputs, fill, first_regions});
  std::vector<NodePtr> results;
  results.reserve(reduction.results);
  for (int64_t i = 0; i < reduction.results; ++i) {
    results.push_back(strided({all, row_major_strides(sizes)},
                              {each, row_major_strides(each), i * c10::multiply_integers(each)}));
  }
  return results;
}

std::vector<NodePtr> sums(const std::vector<NodePtr>& inputs, Dims dims, int count,
                          const std::function<Tiles(const Tiles&)>& terms) {
  Reduction reduction = reduction_of(inputs, dims, count, /*scratch=*/2);
  reduction.step = [dims, terms](Tiles& totals, const Box& box, const Tiles& tiles) {
    Tiles shares = terms(tiles);
    for (at::Tensor& share : shares) share = sum_over(share.expand(sizes_of(box)), dims);
    add_to(totals, shares);
  };
  return reduce(reduction);
}

// Each tile's squares are taken about its own mean, and joined by Chan's formula, so a mean that is
// far from zero costs no precision.
std::vector<NodePtr> moments(const NodePtr& node, Dims dims) {
  Reduction reduction = reduction_of({node}, dims, 3, /*scratch=*/2);
  reduction.step = [dims](Tiles& totals, const Box&, const Tiles& tiles) {
    const auto count = static_cast<double>(count_over(tiles[0].sizes(), dims));
    const at::Tensor own_mean = sum_over(tiles[0], dims) / count;
    const at::Tensor squares = sum_over((tiles[0] - own_mean).square_(), dims).to(at::kDouble);
    const at::Tensor mean = own_mean.to(at::kDouble);
    if (totals.empty()) {
      totals = {mean, squares, mean.new_full(mean.sizes(), count)};
      return;
    }
    const at::Tensor shift = mean - totals[0];
    const at::Tensor share = count / (totals[2] + count);
    totals = {totals[0] + shift * share, totals[1] + squares + shift.square() * totals[2] * share,
              totals[2] + count};
  };
  std::vector<NodePtr> results = reduce(reduction);
  results.pop_back();
  return results;
}

std::vector<NodePtr> exponentials(const NodePtr& node, Dims dims) {
  const auto finite = [](const at::Tensor& most) { return most.masked_fill(most.isinf(), 0); };
  Reduction reduction = reduction_of({node}, dims, 2, /*scratch=*/2);
  reduction.step = [=](Tiles& totals, const Box&, const Tiles& tiles) {
    const at::Tensor tile = tiles[0].to(math_type(tiles[0].scalar_type()));
    at::Tensor most = tile.amax(listed(dims), true).to(at::kDouble);
    if (!totals.empty()) most = most.maximum(totals[0]);
    at::Tensor sum = sum_over((tile - finite(most).to(tile.dtype())).exp_(), dims).to(at::kDouble);
    if (!totals.empty()) sum += totals[1] * (totals[0] - finite(most)).exp();
    totals = {most, sum};
  };
  const std::vector<NodePtr> results = reduce(reduction);
  return {elementwise({results[0]}, at::kDouble, [=](const Tiles& in) { return finite(in[0]); }),
          results[1]};
}

}  // namespace aliquot::tiles
