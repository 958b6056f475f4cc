#include "tiles/distributed.h"

#include <ATen/ops/empty_strided.h>

#include "tiles/context_group.h"
#include "tiles/exchange.h"
#include "tiles/joins.h"
#include "tiles/leaf.h"
#include "tiles/views.h"

namespace aliquot::tiles {
namespace {

NodePtr with_sharding(const NodePtr& node, Sharding sharding) {
  Recipe recipe = reading({broadcast(node, node->sizes)});
  recipe.kernel = [](const Box&, const Tiles& tiles) { return tiles[0]; };
  recipe.is_view = true;
  recipe.sharding = std::move(sharding);
  return lazy(node->sizes, node->options, std::move(recipe));
}

}  // namespace

DistributedNode::DistributedNode(at::IntArrayRef sizes, at::TensorOptions options, TileGrid grid,
                                 Source source, const Sharding& like)
    : StoredNode(sizes, options, std::move(grid), std::move(source),
                 parts_of(box_of(sizes), like.split, like.group->rank())) {
  sharding = {like.group, like.split, /*remote=*/true};
}

void DistributedNode::add(const std::shared_ptr<const Borrowed>& borrowed) {
  std::erase_if(borrowed_, [](const auto& each) { return each.expired(); });
  borrowed_.push_back(borrowed);
}

at::Tensor DistributedNode::compute(const Box& box, const Tiles& tiles) {
  const ContextGroup& group = *sharding.group;
  const std::vector<Box> own = parts_of(box, sharding.split, group.rank());
  if (own.size() == 1 && own.front() == box) return StoredNode::compute(box, tiles);
  for (const auto& weak : own.empty() ? borrowed_ : decltype(borrowed_)()) {
    const auto each = weak.lock();
    if (each && overlap(each->box, box) == box)
      return each->values->compute(relative_to(box, each->box), {});
  }

  const Shape extents = sizes_of(box);
  at::Tensor result = own.empty() ? at::empty(extents, options) : at::Tensor();
  for (const Box& part : own) {
    const at::Tensor values = StoredNode::compute(part, tiles);
    if (!result.defined())
      result = at::empty_strided(extents, strides_like(extents, values), options);
    crop(result, box, part).copy_(values);
  }
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) continue;
    for (const Box& part : parts_of(box, sharding.split, rank))
      read_borrowed(part, crop(result, box, part));
  }
  return result;
}

void DistributedNode::read_borrowed(const Box& box, const at::Tensor& into) const {
  std::vector<std::shared_ptr<const Borrowed>> touching;
  for (const auto& weak : borrowed_) {
    const auto each = weak.lock();
    if (!each || volume(overlap(each->box, box)) == 0) continue;
    if (overlap(each->box, box) == box) {
      into.copy_(each->values->compute(relative_to(box, each->box), {}));
      return;
    }
    touching.push_back(each);
  }
  // A tile that joins two reads may cover elements that nothing uses, and that were not sent.
  into.fill_(into.is_floating_point() ? at::Scalar(NAN) : at::Scalar(0));
  for (const auto& each : touching) {
    const Box both = overlap(each->box, box);
    crop(into, box, both).copy_(each->values->compute(relative_to(both, each->box), {}));
  }
}

Shape extents_for_parts(Sweep sweep, const Split& split) {
  Range longest;
  int64_t begin = 0;
  for (const Split::Run& run : split.runs) {
    if (run.length > longest.size()) longest = {begin, begin + run.length};
    begin += run.length;
  }
  if (!split.is_whole()) sweep.domain[split.dim] = longest;
  return sweep.choose_extents();
}

TileGrid grid_for_parts(const Box& box, at::IntArrayRef extents, const Split& split) {
  TileGrid grid(box, extents);
  if (split.is_whole()) return grid;
  std::vector<int64_t> cuts{0};
  for (const Split::Run& run : split.runs) cuts.push_back(cuts.back() + run.length);
  return grid.cut_at(split.dim, std::move(cuts)).refined(split.dim, extents[split.dim]);
}

void sweep_own_part(const Sweep& sweep, const Sharding& sharding, const Sweep::Visit& visit) {
  if (!sharding.is_split()) return sweep.run(visit);
  const Shape extents = extents_for_parts(sweep, sharding.split);
  const Loan loan = borrow_for_parts(sweep, sharding);
  const LocalReads local;
  for (const Box& part : parts_of(sweep.domain, sharding.split, sharding.group->rank()))
    sweep.run(TileGrid(part, extents), visit);
}

NodePtr with_split(const NodePtr& node, const std::shared_ptr<ContextGroup>& group, Split split) {
  const Sharding& own = node->sharding;
  if (split.is_whole() ? !own.is_split() : split == own.split) return node;
  return with_sharding(node, {group, std::move(split), own.remote, !own.remote});
}

NodePtr redistributed(const NodePtr& node, const std::shared_ptr<ContextGroup>& group,
                      const Split& split) {
  const NodePtr moved = with_split(node, group, split);
  return moved->sharding.aligned ? moved : stored_copy(moved);
}

NodePtr replicated(const NodePtr& node) {
  if (!node->sharding.group) return node;
  return with_sharding(redistributed(node, node->sharding.group, {}), {});
}

NodePtr local_part(const NodePtr& node) {
  const auto& [group, split, remote, aligned, term] = node->sharding;
  const NodePtr own = with_sharding(redistributed(node, group, split), {});
  std::vector<NodePtr> runs;
  for (const Range run : split.ranges(group->rank())) runs.push_back(narrow(own, split.dim, run));
  if (!runs.empty()) return runs.size() == 1 ? runs.front() : concatenate(runs, split.dim);
  Shape none = node->sizes;
  none[split.dim] = 0;
  return constant(none, node->options, 0);
}

NodePtr from_local_part(const at::Tensor& local, const Sharding& like) {
  const Split& split = like.split;
  Shape sizes(local.sizes());
  sizes[split.dim] = total_length(split);
  const Box all = box_of(sizes);
  const Shape extents = extents_for_parts(Sweep::over(constant(sizes, local.options(), 0)), split);
  const TileGrid grid = grid_for_parts(all, extents, split);
  const auto node =
      std::make_shared<DistributedNode>(sizes, local.options(), grid, StoredNode::Source(), like);
  int64_t done = 0;
  for (const Box& part : parts_of(all, split, like.group->rank())) {
    const at::Tensor run = local.narrow(split.dim, done, part[split.dim].size());
    done += run.size(split.dim);
    for (const int64_t tile : grid.touching(part))
      node->write(grid.tile(tile), crop(run, part, grid.tile(tile)));
  }
  return node;
}

}  // namespace aliquot::tiles
