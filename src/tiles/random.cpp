// Random tensors. They are drawn at once and in the order of memory, as plain PyTorch draws them,
// and stored. Masks take a byte an element.
#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones.h>

#include "base/error.h"
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/leaf.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// The CPU's `normal_` transforms this many uniform numbers at a time, and redraws a shorter end.
constexpr int64_t kDrawnTogether = 16;
constexpr int64_t kDrawnTilesInAPage = 8;

/// Gives the next so many numbers, flat.
using Draw = std::function<at::Tensor(int64_t, const at::Generator&)>;

/// Whether drawing in pieces gives the numbers of drawing whole, and leaves the generator alike.
/// A CPU's serial kernels do; kernels that number their threads, as CUDA's do, do not.
bool draws_in_order(const Draw& draw, at::Generator generator) {
  const at::Tensor start = generator.get_state();
  const at::Tensor whole = draw(5 * kDrawnTogether + 3, generator);
  const at::Tensor end = generator.get_state();
  generator.set_state(start);
  const at::Tensor first = draw(3 * kDrawnTogether, generator);
  const bool same = at::cat({first, draw(2 * kDrawnTogether + 3, generator)}).equal(whole) &&
                    generator.get_state().equal(end);
  generator.set_state(start);
  return same;
}

/// Gives a grid's tiles in turn. Numbers are drawn in whole groups, so some may wait for the next.
struct Stream {
  at::Tensor next(const Draw& draw, const at::Generator& generator, const Box& box) {
    if (ready.numel() < volume(box)) {
      int64_t count = round_up(volume(box) - ready.numel(), kDrawnTogether);
      if (undrawn - count < kDrawnTogether) count = undrawn;
      undrawn -= count;
      ready = at::cat({ready, draw(count, generator).to(ready.dtype())});
    }
    const at::Tensor all = std::exchange(ready, ready.slice(0, volume(box)).clone());
    return all.slice(0, 0, volume(box)).view(sizes_of(box));
  }

  at::Tensor ready;
  int64_t undrawn = 0;
};

/// With no tier, each tile keeps the generator as it was, so that its pages can be dropped.
StoredNode::Source redrawing(const TileGrid& grid, Stream stream, const Draw& draw,
                             const at::Generator& generator) {
  std::vector<std::pair<Stream, at::Generator>> starts;
  for (int64_t number = 0; number < grid.count(); ++number) {
    starts.emplace_back(stream, generator.clone());
    stream.next(draw, generator, grid.tile(number));
  }
  return {.fill = [grid, draw, starts = std::move(starts)](const Box& box) {
    auto [own, state] = starts[grid.touching(box).front()];
    return own.next(draw, state.clone(), box);
  }};
}

/// A node like `tensor`, but of `type`, whose elements are drawn in the order of its memory. It is
/// `repeatable` if `draw` heeds the generator that it is given.
NodePtr drawn(const at::Tensor& tensor, at::ScalarType type, const Draw& draw,
              const at::Generator& generator, bool repeatable) {
  Workspace& workspace = Session::workspace();
  const Shape order = memory_order(tensor.strides());
  Shape sizes;
  for (const int64_t dim : order) sizes.push_back(tensor.size(dim));
  // Ranks that share the tensor all draw every number.
  const Sharding shared = sharding_of(tensor);
  const auto keep_own_part = [&](const NodePtr& all) -> NodePtr {
    NodePtr node = permute(all, inverse(order));
    return shared.is_split() ? snapshot(with_split(node, shared.group, shared.split)) : node;
  };
  if (!draws_in_order(draw, generator)) {
    const int64_t whole = 3 * bytes_of(sizes, tensor);
    if (whole / 2 <= workspace.largest_bare()) {
      workspace.make_room(whole);
      return keep_own_part(snapshot(fixed(draw(tensor.numel(), generator).to(type).view(sizes))));
    }
    static std::once_flag said;
    std::call_once(said, notice,
                   concat(*Session::origin(), " is too large to draw whole, and this device's ",
                          "kernel numbers its pieces otherwise: its random numbers have the same ",
                          "distribution as in plain PyTorch, but not the same values"));
  }
  const TileGrid grid(
      box_of(sizes),
      row_major_extents(sizes, workspace.tile_bytes / kDrawnTilesInAPage / tensor.element_size()));
  const at::TensorOptions options = tensor.options().dtype(type);
  Stream stream{at::empty({0}, options), tensor.numel()};
  const bool redraws = repeatable && workspace.bounds.free_bytes && !workspace.cache.has_tier();
  const auto node = std::make_shared<StoredNode>(
      sizes, options, grid,
      redraws ? redrawing(grid, stream, draw, generator) : StoredNode::Source());
  const Split in_order =
      stretched(shared.split, order.empty() ? 0 : inverse(order)[shared.split.dim]);
  for (int64_t number = 0; !redraws && number < grid.count(); ++number) {
    workspace.make_room();
    const Box tile = grid.tile(number);
    const at::Tensor numbers = stream.next(draw, generator, tile);
    if (!shared.is_split() || !parts_of(tile, in_order, shared.group->rank()).empty())
      node->write(tile, numbers);
  }
  return redraws ? permute(node, inverse(order)) : keep_own_part(node);
}

at::Generator generator_of(const RuleCall& call, at::Device device) {
  const c10::IValue& given = call["generator"];
  return given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
}

}  // namespace

Results random_fill(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  // The CPU's `normal_` draws in another way for a tensor that is not contiguous, so a dense copy
  // cannot stand for a slice.
  if (call.tensor_positions().size() > 1 || self.numel() == 0 ||
      !(self.is_non_overlapping_and_dense() || call.name() == "normal_")) {
    return std::nullopt;
  }
  at::assert_no_internal_overlap(self);
  const int64_t step = self.is_cpu() && !self.is_contiguous() ? 2 : 1;
  torch::jit::Stack arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = c10::IValue();
  const Draw draw = [=, op = call.op, options = self.options()](int64_t count,
                                                                const at::Generator& generator) {
    torch::jit::Stack stack = arguments;
    stack[0] = at::empty({count, step}, options).select(1, 0);
    stack[op.schema().argumentIndexWithName("generator").value()] = generator;
    op.callBoxed(stack);
    return stack[0].toTensor().contiguous();
  };
  const at::ScalarType type = call.name() == "bernoulli_" ? at::kBool : self.scalar_type();
  return call.give(drawn(self, type, draw, generator_of(call, self.device()), true));
}

Results dropout(const RuleCall& call) {
  const at::Tensor input = call.tensor("input");
  const double probability = call["p"].toDouble();
  if (!call["train"].toOptional<bool>().value_or(true) || input.numel() == 0 ||
      !input.is_non_overlapping_and_dense()) {
    return std::nullopt;
  }
  const Draw draw = [&](int64_t count, const at::Generator&) {
    return std::get<1>(at::native_dropout(at::ones({count}, input.options()), probability, true));
  };
  const NodePtr mask = drawn(input, at::kBool, draw, generator_of(call, input.device()), false);
  const double scale = probability == 1 ? 0 : 1 / (1 - probability);
  const NodePtr output = elementwise({node_of(input), mask}, input.scalar_type(),
                                     [scale](const Tiles& in) { return in[0] * in[1] * scale; });
  return {{tensor_of(output, input.strides()), tensor_of(mask, input.strides())}};
}

}  // namespace aliquot::tiles
