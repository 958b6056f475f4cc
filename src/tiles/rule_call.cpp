#include "tiles/rule_call.h"

#include <ATen/ops/empty_strided.h>
#include "tiles/distributed.h"

namespace aliquot::tiles {
namespace {

bool writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace

std::string_view RuleCall::name() const {
  const std::string_view full = op.operator_name().name;
  return full.substr(full.rfind(':') + 1);
}

const c10::IValue& RuleCall::operator[](std::string_view argument) const {
  static const c10::IValue kNone;
  const std::optional<int> position = op.schema().argumentIndexWithName(argument);
  return position ? arguments[*position] : kNone;
}

at::Tensor RuleCall::tensor(std::string_view argument) const {
  const c10::IValue& value = (*this)[argument];
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

at::Tensor RuleCall::tensor(size_t position) const {
  return arguments[position].isTensor() ? arguments[position].toTensor() : at::Tensor();
}

NodePtr RuleCall::node(std::string_view argument) const {
  const at::Tensor found = tensor(argument);
  return found.defined() ? node_of(found) : nullptr;
}

Shape RuleCall::ints(std::string_view argument, int64_t count) const {
  const c10::IValue& value = (*this)[argument];
  const Shape list = value.isNone() ? Shape() : value.toDimVector();
  return list.size() == 1 ? Shape(count, list[0]) : list;
}

std::vector<size_t> RuleCall::tensor_positions() const {
  std::vector<size_t> positions;
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (tensor(position).defined()) positions.push_back(position);
  }
  return positions;
}

at::Tensor RuleCall::written() const {
  const auto found = std::ranges::find_if(op.schema().arguments(), writes);
  return found == op.schema().arguments().end() ? at::Tensor() : tensor(found->name());
}

std::vector<SharedShape> shared_shapes(ConstArguments values) {
  std::vector<SharedShape> shapes;
  for_each_tensor(values, [&](size_t, const at::Tensor& tensor) {
    if (Sharding own = sharding_of(tensor); own.is_split())
      shapes.push_back({Shape(tensor.sizes()), std::move(own)});
  });
  return shapes;
}

Results RuleCall::give(NodePtr node, at::IntArrayRef strides) const {
  if (!node->sharding.is_split() && !node->sharding.term) {
    std::vector<SharedShape> shapes = shared_shapes(arguments);
    shapes.insert(shapes.end(), outer.begin(), outer.end());
    const auto like = std::ranges::find(shapes, node->sizes, &SharedShape::sizes);
    if (like != shapes.end()) node = with_split(node, like->sharding.group, like->sharding.split);
  }
  const at::Tensor target = written();
  if (!target.defined()) return {{tensor_of(node, strides)}};
  if (target.sizes() != node->sizes) return std::nullopt;
  assign(target, node);
  return {{target}};
}

TileKernel::TileKernel(const RuleCall& call, std::vector<size_t> positions)
    : op_(call.op),
      arguments_(call.arguments.begin(), call.arguments.end()),
      positions_(std::move(positions)) {
  for (const size_t position : positions_) arguments_[position] = c10::IValue();
}

void TileKernel::set(std::string_view argument, c10::IValue value) {
  if (const std::optional<int> position = op_.schema().argumentIndexWithName(argument))
    arguments_[*position] = std::move(value);
}

Tiles TileKernel::operator()(const Tiles& tiles) const {
  torch::jit::Stack stack = arguments_;
  for (size_t i = 0; i < positions_.size(); ++i)
    stack[positions_[i]] =
        writes(op_.schema().arguments()[positions_[i]]) ? tiles[i].clone() : tiles[i];
  op_.callBoxed(stack);
  Tiles results;
  for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
  return results;
}

Shape largest_shape(ConstArguments values, Shape largest) {
  for_each_tensor(values, [&](size_t, const at::Tensor& tensor) {
    if (!tensor.is_nested() && tensor.numel() > c10::multiply_integers(largest))
      largest = tensor.sizes();
  });
  return largest;
}

at::Tensor miniature(const at::Tensor& tensor, const at::Scalar& value) {
  Shape sizes(tensor.sizes());
  for (int64_t& size : sizes) size = std::min<int64_t>(size, 2);
  Shape distinct = sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (tensor.strides()[dim] == 0) distinct[dim] = std::min<int64_t>(sizes[dim], 1);
  }
  const Shape strides = dense_strides(distinct, memory_order(tensor.strides()));
  return at::empty_strided(distinct, strides, tensor.options()).fill_(value).expand(sizes);
}

}  // namespace aliquot::tiles
