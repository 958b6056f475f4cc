#include "tiles/node.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/core/functional.h>
#include <ATen/ops/scalar_tensor.h>

#include <unordered_set>

#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

/// The fixed costs of a kernel's launch and of each of its rows, as bytes that are copied.
constexpr double kLaunchWork = 64 * kKiB;
constexpr double kRowWork = 64;
constexpr double kFlopsPerByteCopied = 10;

std::atomic<int64_t> nodes_made = 0;

}  // namespace

Node::Node(at::IntArrayRef sizes, at::TensorOptions options)
    : sizes(sizes),
      options(at::TensorOptions(options.dtype()).device(options.device())),
      number(nodes_made++),
      origin(Session::origin()) {}

int64_t Node::bytes(const Box& box) const {
  return volume(box) * static_cast<int64_t>(options.dtype().itemsize());
}

Cost Node::cost(const Box& box) const {
  const int64_t rows = box.empty() ? 1 : volume(box) / std::max<int64_t>(box.back().size(), 1);
  const bool cuts_rows = !box.empty() && box.back().size() < sizes.back();
  return {.bytes = bytes(box),
          .work = kLaunchWork + static_cast<double>(bytes(box)) +
                  (cuts_rows ? kRowWork * static_cast<double>(rows) : 0)};
}

LazyNode::LazyNode(at::IntArrayRef sizes, at::TensorOptions options, Recipe given)
    : Node(sizes, options), recipe(std::move(given)) {
  sharding = recipe.sharding ? *recipe.sharding : infer_sharding(sizes, recipe);
}

Box LazyNode::widen(const Box& box) const {
  Box wide = box;
  for (size_t dim = 0; dim < wide.size(); ++dim) {
    if (recipe.whole[dim]) wide[dim] = {0, sizes[dim]};
  }
  return wide;
}

Regions LazyNode::regions(const Box& box) const {
  return recipe.regions ? recipe.regions(box) : Regions();
}

at::Tensor LazyNode::compute(const Box& box, const Tiles& tiles) {
  const at::Tensor tile = recipe.kernel(box, tiles).to(type());
  return tile.sizes() == sizes_of(box) ? tile : tile.expand(sizes_of(box));
}

Cost LazyNode::cost(const Box& box) const {
  if (recipe.is_view) return {.is_view = true};
  Cost cost = Node::cost(box);
  int64_t read = 0;
  for (const Region& region : regions(box)) read += region.node->bytes(region.box);
  cost.scratch = static_cast<int64_t>(recipe.scratch * static_cast<double>(read + cost.bytes) +
                                      recipe.unfolding * static_cast<double>(cost.bytes));
  cost.work += static_cast<double>(read) +
               recipe.flops * static_cast<double>(volume(box)) / kFlopsPerByteCopied;
  return cost;
}

NodePtr lazy(at::IntArrayRef sizes, at::TensorOptions options, Recipe recipe) {
  return std::make_shared<LazyNode>(sizes, options, std::move(recipe));
}

Input broadcast(NodePtr node, at::IntArrayRef sizes, Dims whole) {
  Shape follows;
  for (int64_t dim = 0; dim < node->dim(); ++dim) {
    const int64_t theirs = dim + std::ssize(sizes) - node->dim();
    follows.push_back(node->sizes[dim] == 1 || whole[theirs] ? Input::kAll : theirs);
  }
  return {std::move(node), std::move(follows)};
}

Recipe reading(std::vector<Input> inputs) {
  Recipe recipe;
  for (const Input& input : inputs) {
    recipe.inputs.push_back(input.node);
    recipe.follows.push_back(input.follows);
  }
  recipe.regions = [inputs = std::move(inputs)](const Box& box) {
    Regions regions;
    for (const auto& [node, follows] : inputs) {
      Box own = box_of(node->sizes);
      for (size_t dim = 0; dim < own.size(); ++dim) {
        if (follows[dim] != Input::kAll) own[dim] = box[follows[dim]];
      }
      regions.push_back({node, std::move(own)});
    }
    return regions;
  };
  return recipe;
}

Recipe broadcasting(const std::vector<NodePtr>& nodes, at::IntArrayRef sizes, Dims whole) {
  return reading(
      c10::fmap(nodes, [&](const NodePtr& node) { return broadcast(node, sizes, whole); }));
}

Shape broadcast_sizes(const std::vector<NodePtr>& nodes) {
  Shape sizes;
  for (const NodePtr& node : nodes) sizes = at::infer_size_dimvector(sizes, node->sizes);
  return sizes;
}

NodePtr elementwise(const std::vector<NodePtr>& inputs, at::ScalarType type,
                    std::function<at::Tensor(const Tiles&)> kernel) {
  const Shape sizes = broadcast_sizes(inputs);
  Recipe recipe = broadcasting(inputs, sizes);
  recipe.kernel = [kernel = std::move(kernel)](const Box&, const Tiles& tiles) {
    return kernel(tiles);
  };
  recipe.scratch = inputs.size() > 1 ? 0.5 : 0;
  return lazy(sizes, inputs.front()->options.dtype(type), std::move(recipe));
}

NodePtr cast(const NodePtr& node, at::ScalarType type) {
  if (node->type() == type) return node;
  NodePtr result = elementwise({node}, type, [](const Tiles& tiles) { return tiles[0]; });
  if (node->sharding.term && c10::isFloatingType(type))
    result->sharding.term = cast(node->sharding.term, type);
  return result;
}

NodePtr on_device(const NodePtr& node, at::Device device) {
  if (node->options.device() == device) return node;
  Recipe recipe = reading({broadcast(node, node->sizes)});
  recipe.kernel = [device](const Box&, const Tiles& tiles) { return tiles[0].to(device); };
  return lazy(node->sizes, node->options.device(device), std::move(recipe));
}

NodePtr constant(at::IntArrayRef sizes, at::TensorOptions options, const at::Scalar& value) {
  at::Tensor one = at::scalar_tensor(value, options);
  return lazy(sizes, options,
              {.kernel = [one = std::move(one)](const Box&, const Tiles&) { return one; },
               .is_view = true});
}

void for_each_upstream(const NodePtr& node, const std::function<void(const NodePtr&)>& visit) {
  std::unordered_set<const Node*> seen{node.get()};
  for (std::vector<NodePtr> waiting{node}; !waiting.empty();) {
    const NodePtr next = std::move(waiting.back());
    waiting.pop_back();
    visit(next);
    const auto* lazy_node = dynamic_cast<const LazyNode*>(next.get());
    if (lazy_node == nullptr) continue;
    for (const NodePtr& input : lazy_node->recipe.inputs) {
      if (seen.insert(input.get()).second) waiting.push_back(input);
    }
  }
}

at::ScalarType math_type(at::ScalarType type) {
  return at::toOpMathType(type);
}

}  // namespace aliquot::tiles
