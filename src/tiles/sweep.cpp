#include "tiles/sweep.h"

#include <ATen/ops/empty_strided.h>

#include <cmath>

#include "tiles/exchange.h"
#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

/// A CPU is quickest on tiles that its caches hold, so it goes on halving while that costs little.
constexpr int64_t kCpuCacheBytes = 16 * kMiB;
constexpr double kCheapHalving = 1.03;
/// A halving that leaves more than this share of the memory is not worth its tiles.
constexpr double kUsefulHalving = 0.97;

/// Tiles of one size, and what the one in the middle takes.
struct Tiling {
  Shape extents;
  int64_t bytes = 0;
  double work = 0;
};

Tiling try_tiling(const Sweep& sweep, Shape extents) {
  Box middle = sweep.domain;
  double tiles = 1;
  for (size_t dim = 0; dim < middle.size(); ++dim) {
    const Range all = sweep.domain[dim];
    const int64_t before = (ceil_div(all.size(), extents[dim]) - 1) / 2;
    middle[dim] = Range{0, extents[dim]}.shifted(all.begin + before * extents[dim]);
    tiles *= static_cast<double>(all.size()) / static_cast<double>(extents[dim]);
  }
  const Evaluation evaluation(sweep.regions(middle));
  const int64_t own = sweep.own_bytes ? sweep.own_bytes(middle) : 0;
  return {std::move(extents), evaluation.working_bytes() + own,
          tiles * (evaluation.work() + static_cast<double>(own) + 1)};
}

/// The halving that adds the least work for the memory that it saves; of equal ones, the outermost.
std::optional<Tiling> best_halving(const Sweep& sweep, const Tiling& now) {
  std::optional<Tiling> best;
  double best_price = HUGE_VAL;
  for (size_t dim = 0; dim < now.extents.size(); ++dim) {
    if (sweep.whole[dim] || now.extents[dim] == 1) continue;
    Shape extents = now.extents;
    extents[dim] = ceil_div(extents[dim], 2);
    Tiling next = try_tiling(sweep, std::move(extents));
    const double left = static_cast<double>(next.bytes) / static_cast<double>(now.bytes);
    if (left > kUsefulHalving) continue;
    const double price = (next.work / now.work - 1 + 0.01 * static_cast<double>(dim)) / (1 - left);
    if (price >= best_price) continue;
    best_price = price;
    best = std::move(next);
  }
  return best;
}

}  // namespace

Sweep Sweep::over(const NodePtr& node, const Box& box) {
  return {box,
          [node](const Box& tile) {
            return Regions{{node, tile}};
          },
          // A view costs nothing until it is copied.
          [node](const Box& tile) { return node->bytes(tile); }};
}

Shape Sweep::choose_extents() const {
  const Workspace& workspace = Session::workspace();
  if (volume(domain) == 0) return Shape(domain.size(), 1);
  Tiling now = try_tiling(*this, sizes_of(domain));
  const int64_t ideal = workspace.device.is_cpu() ? kCpuCacheBytes : INT64_MAX;
  while (now.bytes > std::min(ideal, workspace.working_bytes())) {
    std::optional<Tiling> next = best_halving(*this, now);
    if (!next) break;
    if (now.bytes <= workspace.working_bytes() && next->work > kCheapHalving * now.work) break;
    now = *std::move(next);
  }
  return now.extents;
}

void Sweep::run(const TileGrid& grid, const Visit& visit) const {
  Workspace& workspace = Session::workspace();
  std::optional<Evaluation> next;
  for (int64_t number = 0; number < grid.count(); ++number) {
    const Box box = grid.tile(number);
    const Evaluation evaluation =
        next ? std::exchange(next, std::nullopt).value() : Evaluation(regions(box));
    if (number + 1 < grid.count()) next.emplace(regions(grid.tile(number + 1)));
    const int64_t own = own_bytes ? own_bytes(box) : 0;
    evaluation.require_room(own);
    workspace.make_room(evaluation.working_bytes() + own);
    if (workspace.cache.has_tier()) {
      workspace.cache.begin_tile();
      evaluation.prefetch();
      if (next) next->prefetch();
    }
    const Loan loan = borrow_on_all(evaluation.wanted());
    const LocalReads local;
    visit(box, evaluation.run());
    ++workspace.computed_tiles;
    workspace.progress.tick();
  }
}

at::Tensor read(const NodePtr& node, const Box& box) {
  if (volume(box) == 0) return Evaluation({{node, box}}).run().front();
  Sweep sweep = Sweep::over(node, box);
  sweep.own_bytes = nullptr;
  at::Tensor result;
  sweep.run([&](const Box& part, const Tiles& tiles) {
    if (part == box) {
      result = tiles[0];
      return;
    }
    const Shape sizes = sizes_of(box);
    if (!result.defined())
      result = at::empty_strided(sizes, strides_like(sizes, tiles[0]), node->options);
    crop(result, box, part).copy_(tiles[0]);
  });
  return result;
}

void read_into(const NodePtr& node, const at::Tensor& tensor) {
  const Box all = box_of(node->sizes);
  Sweep::over(node).run(
      [&](const Box& part, const Tiles& tiles) { crop(tensor, all, part).copy_(tiles[0]); });
}

}  // namespace aliquot::tiles
