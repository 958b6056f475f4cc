#include "tiles/joins.h"

#include <ATen/ops/empty_strided.h>
#include "tiles/context_group.h"

namespace aliquot::tiles {

at::Tensor pad_tile(const at::Tensor& tile, const Box& held, const Box& window,
                    const at::Scalar& fill) {
  const Box inner = overlap(held, window);
  if (inner == window) return crop(tile, held, window);
  const Shape sizes = sizes_of(window);
  at::Tensor result = at::empty_strided(sizes, strides_like(sizes, tile), tile.options());
  if (volume(inner) == 0) return result.fill_(fill);
  for (size_t dim = 0; dim < window.size(); ++dim) {
    Box border = window;
    for (const Range side :
         {Range{window[dim].begin, inner[dim].begin}, Range{inner[dim].end, window[dim].end}}) {
      border[dim] = side;
      if (!side.empty()) crop(result, window, border).fill_(fill);
    }
  }
  crop(result, window, inner).copy_(crop(tile, held, inner));
  return result;
}

NodePtr padded(const NodePtr& node, const Box& window, const at::Scalar& fill) {
  const Box all = box_of(node->sizes);
  if (window == all) return node;
  const auto shifted = [window](Box box) {
    for (size_t dim = 0; dim < box.size(); ++dim) box[dim] = box[dim].shifted(window[dim].begin);
    return box;
  };
  return lazy(sizes_of(window), node->options,
              {{node},
               [=](const Box& box) {
                 return Regions{{node, overlap(shifted(box), all)}};
               },
               [=](const Box& box, const Tiles& tiles) {
                 return pad_tile(tiles[0], overlap(shifted(box), all), shifted(box), fill);
               }});
}

NodePtr concatenate(const std::vector<NodePtr>& nodes, int64_t dim) {
  Shape sizes = nodes.front()->sizes;
  sizes[dim] = 0;
  for (const NodePtr& node : nodes) sizes[dim] += node->sizes[dim];
  const auto regions = [nodes, dim](const Box& box) {
    Regions found;
    Range wanted = box[dim];
    for (const NodePtr& node : nodes) {
      Box part = box;
      part[dim] = intersect(wanted, {0, node->sizes[dim]});
      if (!part[dim].empty()) found.push_back({node, part});
      wanted = wanted.shifted(-node->sizes[dim]);
    }
    return found;
  };
  const auto kernel = [dim](const Box& box, const Tiles& tiles) {
    if (tiles.size() == 1) return tiles[0];
    const Shape own = sizes_of(box);
    at::Tensor result = at::empty_strided(own, strides_like(own, tiles[0]), tiles[0].options());
    int64_t done = 0;
    for (const at::Tensor& tile : tiles) {
      result.narrow(dim, done, tile.size(dim)).copy_(tile);
      done += tile.size(dim);
    }
    return result;
  };
  Recipe recipe{nodes, regions, kernel};
  Sharding& sharding = recipe.sharding.emplace(infer_sharding(sizes, recipe));
  // Parts that are joined along their split stay where they are.
  Split joined{static_cast<int>(dim)};
  for (const NodePtr& node : nodes) {
    if (node->sharding.split.dim != dim) break;
    for (const Split::Run& run : node->sharding.split.runs) append_run(joined, run);
  }
  if (sharding.group && total_length(joined) == sizes[dim] &&
      joined.runs.size() <= most_runs(sharding.group->size()))
    sharding.split = std::move(joined);
  return lazy(sizes, nodes.front()->options, std::move(recipe));
}

}  // namespace aliquot::tiles
