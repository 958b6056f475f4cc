#include "tiles/rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "tiles/distributed.h"
#include "tiles/leaf.h"
#include "tiles/session.h"
#include "tiles/stored.h"
#include "tiles/views.h"

namespace aliquot::tiles {
namespace {

constexpr int64_t kIndexBytes = sizeof(int64_t);

/// The places in `indices` of those that lie in `range`.
at::Tensor hits_in(const at::Tensor& indices, Range range, int64_t skipped = -1) {
  return ((indices >= range.begin) & (indices < range.end) & (indices != skipped))
      .nonzero()
      .squeeze(1);
}

/// How many rows of `node` along `dim` are read at a time.
int64_t rows_at_once(const Node& node, int64_t dim) {
  const int64_t row = std::max(node.bytes() / node.sizes[dim], kIndexBytes);
  return std::max<int64_t>(Session::workspace().tile_bytes / 2 / row, 1);
}

/// A sweep cannot see what these nodes read, so they keep their rows whole where those are short.
Dims whole_rows(const Node& node, int64_t dim) {
  return rows_at_once(node, dim) > 1 ? dims_between(0, node.dim()).reset(dim) : Dims();
}

}  // namespace

Range span_of(const at::Tensor& indices) {
  return {indices.min().item<int64_t>(), indices.max().item<int64_t>() + 1};
}

c10::List<std::optional<at::Tensor>> along(int64_t dim, const at::Tensor& indices) {
  c10::List<std::optional<at::Tensor>> list;
  list.resize(dim);
  list.push_back(indices);
  return list;
}

at::Tensor rows_to_put_in(const at::Tensor& tile) {
  return tile.to(math_type(tile.scalar_type()), false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

void put_in_tile(at::Tensor& tile, Range rows, const Put& how, const at::Tensor& indices,
                 const std::function<at::Tensor(Range)>& values) {
  const at::Tensor hits = hits_in(indices, rows, how.skipped);
  if (hits.numel() == 0) return;
  const Range needed = span_of(hits);
  const at::Tensor places = indices.index_select(0, hits) - rows.begin;
  const at::Tensor picked =
      values(needed).index(along(how.dim, hits - needed.begin)).to(tile.dtype());
  // Of the two, each device has one that adds in a fixed order.
  how.accumulate&& tile.is_cpu() ? tile.index_add_(how.dim, places, picked)
                                 : tile.index_put_(along(how.dim, places), picked, how.accumulate);
}

Range require_indices(const NodePtr& index, Range allowed, int64_t size) {
  Range all{INT64_MAX, INT64_MIN};
  Sweep::over(index).run(
      [&](const Box&, const Tiles& tiles) { all = hull({all}, {span_of(tiles[0])})[0]; });
  TORCH_CHECK_INDEX(all.begin >= allowed.begin && all.end <= allowed.end, "index ",
                    all.begin < allowed.begin ? all.begin : all.end - 1,
                    " is out of range for a dimension of size ", size);
  return all;
}

NodePtr take_rows(const NodePtr& source, int64_t dim, const NodePtr& index) {
  Shape sizes = source->sizes;
  sizes[dim] = index->sizes[0];
  const Sharding& shared = source->sharding;
  if (shared.is_split() && shared.split.dim == dim) return take_shared_rows(source, dim, index);
  const int64_t rows = rows_at_once(*source, dim);
  if (rows >= source->sizes[dim] || shared.group || is_in_memory(source)) {
    Recipe recipe = reading({broadcast(source, sizes, Dims().set(dim)), {index, {dim}}});
    recipe.kernel = [dim](const Box&, const Tiles& in) { return in[0].index(along(dim, in[1])); };
    return lazy(sizes, source->options, std::move(recipe));
  }
  Recipe recipe = reading({{index, {dim}}});
  recipe.inputs.push_back(source);
  recipe.whole = whole_rows(*source, dim);
  recipe.scratch = 2;
  recipe.kernel = [=](const Box& box, const Tiles& in) {
    at::Tensor result = at::empty(sizes_of(box), source->options);
    for (const Range range : split(span_of(in[0]), rows)) {
      const at::Tensor hits = hits_in(in[0], range);
      if (hits.numel() == 0) continue;
      const at::Tensor wanted = in[0].index_select(0, hits);
      Box part = box;
      part[dim] = span_of(wanted);
      result.index_copy_(dim, hits, read(source, part).index(along(dim, wanted - part[dim].begin)));
    }
    return result;
  };
  return lazy(sizes, source->options, std::move(recipe));
}

NodePtr put_rows(const NodePtr& base, const Put& put) {
  if (put.values->bytes() == 0) return base;
  if (put.values->sharding.group || put.index->sharding.group || base->sharding.group)
    return put_shared_rows(base, put);
  const int64_t dim = put.dim;
  // Each run of the index, and the rows that it reaches.
  std::vector<std::pair<Range, Range>> runs;
  bool ascending = true;
  for (const Range run : split({0, put.index->sizes[0]}, rows_at_once(*put.values, dim))) {
    const Range reached = span_of(read(put.index, {run}));
    ascending = ascending && (runs.empty() || runs.back().second.end <= reached.begin + 1);
    runs.emplace_back(run, reached);
  }
  const NodePtr values = ascending ? put.values : stored(put.values);
  Recipe recipe = reading({broadcast(base, base->sizes)});
  recipe.inputs.insert(recipe.inputs.end(), {put.index, values});
  recipe.whole = whole_rows(*base, dim);
  recipe.scratch = 0.5;
  recipe.kernel = [=, index = put.index,
                   how = Put{dim, nullptr, nullptr, put.accumulate, put.skipped}](const Box& box,
                                                                                  const Tiles& in) {
    at::Tensor result = rows_to_put_in(in[0]);
    for (const auto& [run, reached] : runs) {
      if (intersect(reached, box[dim]).empty()) continue;
      put_in_tile(result, box[dim], how, read(index, {run}), [&, first = run.begin](Range needed) {
        Box part = box;
        part[dim] = needed.shifted(first);
        return read(values, part);
      });
    }
    return result;
  };
  return lazy(base->sizes, base->options, std::move(recipe));
}

NodePtr positions_in(const NodePtr& mask) {
  const NodePtr flat = reshape(replicated(mask), {c10::multiply_integers(mask->sizes)});
  const int64_t at_once = std::max<int64_t>(Session::workspace().tile_bytes / 2 / kIndexBytes, 1);
  std::vector<int64_t> cuts{0};
  std::map<int64_t, Range> sources;
  for (const Range range : split({0, flat->sizes[0]}, at_once)) {
    const auto count = read(flat, {range}).count_nonzero().item<int64_t>();
    if (count == 0) continue;
    sources[cuts.back()] = range;
    cuts.push_back(cuts.back() + count);
  }
  const at::TensorOptions options = mask->options.dtype(at::kLong);
  if (sources.empty()) return constant({0}, options, 0);
  const auto fill = [flat, sources](const Box& tile) {
    const Range range = sources.at(tile[0].begin);
    return read(flat, {range}).nonzero().squeeze(1) + range.begin;
  };
  return std::make_shared<StoredNode>(cuts.back(), options, TileGrid({cuts}),
                                      StoredNode::Source{{flat}, fill});
}

}  // namespace aliquot::tiles
