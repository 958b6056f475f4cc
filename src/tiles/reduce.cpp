#include "tiles/reduce.h"

#include <ATen/ops/stack.h>

#include <ATen/ops/zeros.h>
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/exchange.h"
#include "tiles/partial_sum.h"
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

Reduction::Step merging(const Reduction& reduction,
                        std::function<Tiles(const Box&, const Tiles&)> totals_of) {
  return [merge = reduction.merge, totals_of = std::move(totals_of)](Tiles& totals, const Box& box,
                                                                     const Tiles& tiles) {
    Tiles own = totals_of(box, tiles);
    totals.empty() ? void(totals = std::move(own)) : merge(totals, own);
  };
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

namespace {

/// Computes a reduction's results as one node, along a new first dimension.
struct StackedResults {
  explicit StackedResults(Reduction given) : reduction(std::move(given)) {
    for (const int64_t dim : listed(reduction.reduced)) sizes[dim] = own_extents[dim] = 1;
    sizes.insert(sizes.begin(), reduction.results);
    own_extents.insert(own_extents.begin(), reduction.results);
  }

  bool crosses_ranks() const {
    return sharding.is_split() && reduction.reduced[sharding.split.dim];
  }

  /// The boxes of the domain that `rank` reads for a tile of the results.
  std::vector<Box> domain_of(const Box& tile, int rank) const {
    Box box(tile.begin() + 1, tile.end());
    for (const int64_t dim : listed(reduction.reduced)) box[dim] = sweep.domain[dim];
    return parts_of(box, sharding.split, rank);
  }

  /// Zeros if this rank has no part.
  at::Tensor own_totals(const Box& tile) const {
    const LocalReads local;
    Tiles totals;
    for (const Box& part : domain_of(tile, rank)) {
      sweep.run(TileGrid(part, extents),
                [&](const Box& box, const Tiles& tiles) { reduction.step(totals, box, tiles); });
    }
    if (totals.empty()) return at::zeros(sizes_of(tile), reduction.options);
    return (totals.size() == 1 ? totals[0].unsqueeze(0) : at::stack(totals)).expand(sizes_of(tile));
  }

  /// Collective. Merges all ranks' totals, in the order of the ranks.
  at::Tensor merged_totals(const Box& tile) const {
    const at::Tensor own = own_totals(tile).to(reduction.options);
    const std::vector all = sharding.group->ranks().all_gather(
        own, std::vector(sharding.group->size(), own.sizes().vec()), collective_name());
    Tiles totals;
    for (int other = 0; other < std::ssize(all); ++other) {
      if (domain_of(tile, other).empty()) continue;
      totals.empty() ? void(totals = all[other].unbind())
                     : reduction.merge(totals, all[other].unbind());
    }
    return at::stack(totals);
  }

  Reduction reduction;
  Sweep sweep = reduction.sweep();
  Sharding sharding = infer_sharding(reduction.domain, reduction.reads);
  int rank = sharding.group ? sharding.group->rank() : 0;
  Shape extents = extents_for_parts(sweep, sharding.split);
  Shape sizes = reduction.domain;
  Shape own_extents = extents;
};

NodePtr reduce_stacked(const std::shared_ptr<const StackedResults>& plan) {
  const auto& [reduction, sweep, sharding, rank, extents, sizes, own_extents] = *plan;
  Loan loan = borrow_for_parts(sweep, sharding);
  if (plan->crosses_ranks() && reduction.merge) {
    const TileGrid grid(box_of(sizes), own_extents);
    const auto all =
        std::make_shared<StoredNode>(sizes, reduction.options, grid, StoredNode::Source());
    for (int64_t tile = 0; tile < grid.count(); ++tile)
      all->write(grid.tile(tile), plan->merged_totals(grid.tile(tile)));
    return all;
  }
  const auto first_regions = [plan](const Box& tile) {
    const std::vector<Box> parts = plan->domain_of(tile, plan->rank);
    return parts.empty() ? Regions()
                         : plan->sweep.regions(TileGrid(parts.front(), plan->extents).tile(0));
  };
  const Sharding kept =
      plan->crosses_ranks()
          ? Sharding()
          : Sharding{sharding.group, stretched(sharding.split, sharding.split.dim + 1)};
  const NodePtr own =
      store(sizes, reduction.options, own_extents,
            {reduction.reads.inputs, [plan](const Box& tile) { return plan->own_totals(tile); },
             first_regions, std::move(loan)},
            kept);
  return plan->crosses_ranks() ? std::make_shared<PartialSum>(sharding.group, own) : own;
}

}  // namespace

std::vector<NodePtr> reduce(const Reduction& reduction) {
  const NodePtr all = reduce_stacked(std::make_shared<StackedResults>(reduction));
  const Shape& sizes = all->sizes;
  const Shape each(sizes.begin() + 1, sizes.end());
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
  reduction.merge = [](Tiles& totals, const Tiles& others) {
    const at::Tensor shift = others[0] - totals[0];
    const at::Tensor share = others[2] / (totals[2] + others[2]);
    totals = {totals[0] + shift * share, totals[1] + others[1] + shift.square() * totals[2] * share,
              totals[2] + others[2]};
  };
  reduction.step = merging(reduction, [dims](const Box&, const Tiles& tiles) {
    const auto count = static_cast<double>(count_over(tiles[0].sizes(), dims));
    const at::Tensor own_mean = sum_over(tiles[0], dims) / count;
    const at::Tensor squares = sum_over((tiles[0] - own_mean).square_(), dims).to(at::kDouble);
    const at::Tensor mean = own_mean.to(at::kDouble);
    return Tiles{mean, squares, mean.new_full(mean.sizes(), count)};
  });
  std::vector<NodePtr> results = reduce(reduction);
  results.pop_back();
  return results;
}

std::vector<NodePtr> exponentials(const NodePtr& node, Dims dims) {
  const auto finite = [](const at::Tensor& most) { return most.masked_fill(most.isinf(), 0); };
  Reduction reduction = reduction_of({node}, dims, 2, /*scratch=*/2);
  reduction.merge = [=](Tiles& totals, const Tiles& others) {
    const at::Tensor most = totals[0].maximum(others[0]);
    const auto shifted = [&](const Tiles& each) {
      return each[1] * (each[0] - finite(most)).exp();
    };
    totals = {most, shifted(totals) + shifted(others)};
  };
  reduction.step = merging(reduction, [=](const Box&, const Tiles& tiles) {
    const at::Tensor tile = tiles[0].to(math_type(tiles[0].scalar_type()));
    const at::Tensor most = tile.amax(listed(dims), true);
    return Tiles{most.to(at::kDouble),
                 sum_over((tile - finite(most)).exp_(), dims).to(at::kDouble)};
  });
  const std::vector<NodePtr> results = reduce(reduction);
  return {elementwise({results[0]}, at::kDouble, [=](const Tiles& in) { return finite(in[0]); }),
          results[1]};
}

}  // namespace aliquot::tiles
