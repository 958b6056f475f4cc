#include "tiles/stored.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <ATen/ops/zeros.h>
#include "tiles/distributed.h"
#include "tiles/exchange.h"
#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

constexpr int64_t kPagesInATile = 16;
constexpr int64_t kSmallestPageBytes = 256 * kKiB;
/// A page that is read in part is often still there for the next tile.
constexpr double kUnwantedWork = 0.5;
/// With no tier, a gradient smaller than this share of the budget is kept, as computing it again
/// would keep all gradients before it.
constexpr int64_t kKeptGradientDivisor = 8;

/// Pages are thin along the first dimension that is cut, where neighbouring tiles are furthest
/// apart in a sweep, so that a halo brings little else with it.
TileGrid pages_of(const TileGrid& grid, const Node& node, int64_t tile_bytes) {
  if (grid.count() == 0) return grid;
  const Box first = grid.tile(0);
  const int64_t wanted =
      std::max(tile_bytes / kPagesInATile, std::min(tile_bytes, kSmallestPageBytes));
  const int64_t pieces = node.bytes(first) / wanted;
  if (pieces < 2) return grid;
  size_t dim = 0;
  while (dim < first.size() && (grid.count(dim) == 1 || first[dim].size() == 1)) ++dim;
  if (dim == first.size()) return grid;
  return grid.refined(dim, ceil_div(first[dim].size(), pieces));
}

bool owns_its_memory(const at::Tensor& tile) {
  return tile.is_non_overlapping_and_dense() && tile.storage().use_count() == 1 &&
         tile.nbytes() == tile.storage().nbytes();
}

}  // namespace

StoredNode::StoredNode(at::IntArrayRef sizes, at::TensorOptions options, TileGrid grid,
                       Source source, const std::vector<Box>& parts)
    : Node(sizes, options),
      workspace_(Session::workspace().shared_from_this()),
      grid_(std::move(grid)),
      page_grid_(pages_of(grid_, *this, workspace_->tile_bytes)),
      pages_(page_grid_.count()),
      source_(std::move(source)),
      filled_(grid_.count(), true) {
  for (PagePtr& page : pages_) page = std::make_shared<Page>();
  for (const Box& part : parts) {
    own_bytes_ += bytes(part);
    if (volume(part) == 0) continue;
    for (const int64_t tile : grid_.touching(part)) filled_[tile] = false;
  }
  unfilled_ = own_tiles_ = std::ranges::count(filled_, false);
  if (own_tiles_ == 0) source_ = {};
  recomputes_ =
      source_.fill && workspace_->drops_pages() &&
      (c10::GradMode::is_enabled() || own_bytes_ > workspace_->bounds.most / kKeptGradientDivisor);
}

StoredNode::~StoredNode() {
  pages_.clear();
  workspace_->release_idle_memory();
}

Cost StoredNode::cost(const Box& box) const {
  Cost cost = Node::cost(box);
  cost.work += kUnwantedWork * static_cast<double>(bytes(page_grid_.cover(box)) - cost.bytes);
  return cost;
}

void StoredNode::write(const Box& tile, const at::Tensor& values) {
  const std::vector<int64_t> indices = page_grid_.touching(tile);
  for (const int64_t index : indices) {
    if (source_.fill && !pages_[index]->is_missing()) continue;
    at::Tensor data = values;
    if (indices.size() > 1 || values.scalar_type() != type() || !owns_its_memory(values)) {
      const Box box = page_grid_.tile(index);
      data = at::empty_strided(sizes_of(box), strides_like(sizes_of(box), values), options);
      data.copy_(crop(values, tile, box));
    }
    workspace_->cache.put(pages_[index], std::move(data));
  }
}

void StoredNode::fill(int64_t tile) {
  if (std::exchange(session_, Session::number()) != session_) fills_ = 0;
  const double times = static_cast<double>(++fills_) / static_cast<double>(own_tiles_);
  if (workspace_->note_thrashing(times)) fills_ = 0;
  const Box box = grid_.tile(tile);
  const int64_t tiles_before = workspace_->computed_tiles;
  const LocalReads local;
  const bool is_lost = filled_[tile] && workspace_->has_given_up();
  const at::Tensor values = is_lost ? at::zeros(sizes_of(box), options) : source_.fill(box);
  if (recomputes_) {
    // Each tile that had to be computed for this one counts.
    const auto work = static_cast<double>(workspace_->computed_tiles - tiles_before);
    for (const int64_t index : page_grid_.touching(box))
      pages_[index]->work_per_byte = work / static_cast<double>(bytes(box));
  }
  write(box, values);
  if (filled_[tile]) return;
  filled_[tile] = true;
  if (--unfilled_ == 0 && !recomputes_) source_ = {};
}

at::Tensor StoredNode::page(int64_t index) {
  // Writing a tile's later pages may evict its first.
  while (pages_[index]->is_missing()) fill(grid_.touching(page_grid_.tile(index)).front());
  return workspace_->cache.get(pages_[index]);
}

at::Tensor StoredNode::compute(const Box& box, const Tiles& /*tiles*/) {
  const std::vector<int64_t> indices = page_grid_.touching(box);
  if (indices.size() == 1) return crop(page(indices[0]), page_grid_.tile(indices[0]), box);
  // First, so that a deep recomputation does not hold a result at each level.
  for (const int64_t index : indices) {
    if (pages_[index]->is_missing()) page(index);
  }
  at::Tensor result;
  for (const int64_t index : indices) {
    const at::Tensor data = page(index);
    if (!result.defined())
      result = at::empty_strided(sizes_of(box), strides_like(sizes_of(box), data), options);
    const Box held = page_grid_.tile(index);
    const Box part = overlap(held, box);
    crop(result, box, part).copy_(crop(data, held, part));
  }
  return result;
}

void StoredNode::prefetch(const Box& box) {
  for (const int64_t index : page_grid_.touching(box)) workspace_->prefetch(pages_[index]);
  if (!source_.regions) return;
  for (const int64_t tile : grid_.touching(box)) {
    if (!filled_[tile]) return Evaluation(source_.regions(grid_.tile(tile))).prefetch();
  }
}

void StoredNode::complete_inputs() {
  for (const NodePtr& input : std::vector(source_.inputs)) {
    for_each_upstream(input, [](const NodePtr& node) {
      if (auto* other = dynamic_cast<StoredNode*>(node.get())) other->complete();
    });
  }
}

void StoredNode::complete() {
  // Its first pages would be gone before its last were made.
  if (recomputes_ && own_bytes_ > workspace_->bounds.most / 2) return;
  for (int64_t tile = 0; source_.fill && unfilled_ > 0 && tile < grid_.count(); ++tile) {
    if (filled_[tile]) continue;
    if (source_.regions && tile + 1 < grid_.count() && workspace_->cache.has_tier()) {
      Evaluation(source_.regions(grid_.tile(tile))).prefetch();
      Evaluation(source_.regions(grid_.tile(tile + 1))).prefetch();
    }
    fill(tile);
  }
}

void StoredNode::seal() {
  TORCH_INTERNAL_ASSERT(!recomputes_ || unfilled_ == own_tiles_);
  recomputes_ = false;
  complete();
}

std::shared_ptr<StoredNode> store(at::IntArrayRef sizes, at::TensorOptions options,
                                  at::IntArrayRef extents, StoredNode::Source source,
                                  const Sharding& sharding) {
  TileGrid grid = grid_for_parts(box_of(sizes), extents, sharding.split);
  if (!sharding.is_split())
    return std::make_shared<StoredNode>(sizes, options, std::move(grid), std::move(source));
  return std::make_shared<DistributedNode>(sizes, options, std::move(grid), std::move(source),
                                           sharding);
}

std::shared_ptr<StoredNode> stored_copy(const NodePtr& node) {
  const Sweep sweep = Sweep::over(node);
  const Sharding& sharding = node->sharding;
  const auto fill = [sweep](const Box& tile) {
    at::Tensor result;
    sweep.run(TileGrid(tile, sizes_of(tile)),
              [&](const Box&, const Tiles& tiles) { result = tiles[0]; });
    return result;
  };
  return store(node->sizes, node->options, extents_for_parts(sweep, sharding.split),
               {{node}, fill, sweep.regions, borrow_for_parts(sweep, sharding)}, sharding);
}

NodePtr stored(const NodePtr& node) {
  bool computes = false;
  for_each_upstream(node, [&](const NodePtr& each) {
    const auto* lazy_node = dynamic_cast<const LazyNode*>(each.get());
    computes = computes || (lazy_node != nullptr && !lazy_node->recipe.is_view);
  });
  return computes && node->bytes() > 0 ? stored_copy(node) : node;
}

std::shared_ptr<StoredNode> snapshot(const NodePtr& node) {
  std::shared_ptr<StoredNode> copy = stored_copy(node);
  copy->seal();
  return copy;
}

}  // namespace aliquot::tiles
