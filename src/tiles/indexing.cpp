// Embeddings, and indexing by tensors and masks. All become picking or putting rows.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtils.h>

#include "tiles/joins.h"
#include "tiles/reduce.h"
#include "tiles/rows.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

NodePtr flattened(const NodePtr& node) {
  return reshape(node, {c10::multiply_integers(node->sizes)});
}

bool is_index(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt;
}

/// A flat node of a tensor of indices that must be from 0 to before `size`.
NodePtr row_numbers(const at::Tensor& indices, int64_t size) {
  NodePtr node = cast(flattened(node_of(indices)), at::kLong);
  require_indices(node, {0, size}, size);
  return node;
}

/// Advanced indexing as one index into a tensor whose indexed dimensions have been joined.
struct Selection {
  /// The tensor's dimensions, with the indexed ones side by side.
  Shape order;
  /// Its sizes in that order, and then with the indexed ones joined, which is dimension `dim`.
  Shape permuted;
  Shape joined;
  int64_t dim = 0;
  /// Flat.
  NodePtr index;
  /// The sizes of what is selected.
  Shape sizes;
  /// Of the broadcast indices' last dimension.
  int64_t last_size = 1;

  NodePtr join(const NodePtr& node) const { return reshape(permute(node, order), joined); }
  NodePtr split(const NodePtr& node) const {
    return permute(reshape(node, permuted), inverse(order));
  }
};

/// Empty if torch would refuse the indices.
std::optional<Selection> select_by(const at::Tensor& self, const c10::IValue& indices) {
  Dims indexed;
  NodePtr linear;
  int64_t dim = 0;
  int64_t count = 1;
  for (const c10::IValue& item : indices.toListRef()) {
    const at::Tensor tensor = item.isTensor() ? item.toTensor() : at::Tensor();
    const bool mask = tensor.defined() && tensor.scalar_type() == at::kBool;
    const int64_t first = std::exchange(dim, dim + (mask ? tensor.dim() : 1));
    if (!tensor.defined()) continue;
    if (dim > self.dim() || dim == first || tensor.numel() == 0) return std::nullopt;
    const at::IntArrayRef covered = self.sizes().slice(first, dim - first);
    if (mask ? tensor.sizes() != covered : !is_index(tensor)) return std::nullopt;
    indexed |= dims_between(first, dim);
    const int64_t size = c10::multiply_integers(covered);
    count *= size;
    NodePtr own = on_device(node_of(tensor), self.device());
    own = mask ? positions_in(own) : cast(own, at::kLong);
    if (!mask && require_indices(own, {-size, size}, size).begin < 0)
      own =
          elementwise({own}, at::kLong, [size](const Tiles& in) { return in[0].remainder(size); });
    linear = !linear ? own : elementwise({linear, own}, at::kLong, [size](const Tiles& in) {
      return in[0] * size + in[1];
    });
  }
  if (!linear) return std::nullopt;

  Selection selection;
  const Shape picked = listed(indexed);
  const Shape others = listed(dims_between(0, self.dim()) & ~indexed);
  // Indexed dimensions that are not neighbours go first, as in NumPy.
  selection.dim = picked.back() - picked.front() + 1 == std::ssize(picked) ? picked.front() : 0;
  selection.order = others;
  selection.order.insert(selection.order.begin() + selection.dim, picked.begin(), picked.end());
  for (const int64_t each : selection.order) selection.permuted.push_back(self.size(each));
  for (const int64_t each : others) selection.sizes.push_back(self.size(each));
  selection.joined = selection.sizes;
  selection.joined.insert(selection.joined.begin() + selection.dim, count);
  selection.sizes.insert(selection.sizes.begin() + selection.dim, linear->sizes.begin(),
                         linear->sizes.end());
  selection.index = flattened(linear);
  if (linear->dim() > 0) selection.last_size = linear->sizes.back();
  return selection;
}

/// As torch lays out what `index` gives.
Shape selected_strides(const RuleCall& call, const Selection& selection) {
  const at::Tensor self = miniature(call.tensor("self"), 0);
  c10::List<std::optional<at::Tensor>> indices;
  for (const c10::IValue& item : call["indices"].toListRef()) {
    const at::Tensor tensor = item.isTensor() ? item.toTensor() : at::Tensor();
    if (!tensor.defined() || is_index(tensor)) {
      indices.push_back(tensor.defined() ? miniature(tensor, 0) : tensor);
      continue;
    }
    // A mask stands for an index along each of its dimensions.
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      indices.push_back(self.new_zeros({std::min<int64_t>(selection.last_size, 2)}, at::kLong));
  }
  return strides_like(selection.sizes, self.index(indices));
}

/// `self[mask] = number`, which needs no positions.
Results fill_where(const RuleCall& call, const at::Tensor& self) {
  const c10::ArrayRef<c10::IValue> indices = call["indices"].toListRef();
  const at::Tensor mask =
      indices.size() == 1 && indices[0].isTensor() ? indices[0].toTensor() : self;
  if (mask.is_same(self) || mask.scalar_type() != at::kBool || call["accumulate"].toBool() ||
      call.tensor("values").numel() != 1 || mask.dim() > self.dim() ||
      mask.sizes() != self.sizes().slice(0, mask.dim())) {
    return std::nullopt;
  }
  Shape sizes(mask.sizes());
  sizes.resize(self.dim(), 1);
  return call.give(
      elementwise({node_of(self), on_device(reshape(node_of(mask), sizes), self.device()),
                   on_device(reshape(call.node("values"), {}), self.device())},
                  self.scalar_type(), [](const Tiles& in) { return in[2].where(in[1], in[0]); }));
}

Results index_by_tensors(const RuleCall& call, const at::Tensor& self) {
  const at::Tensor values = call.tensor("values");
  if (values.defined() && values.dtype() != self.dtype()) return std::nullopt;
  if (Results filled = values.defined() ? fill_where(call, self) : Results()) return filled;
  const std::optional<Selection> selection = select_by(self, call["indices"]);
  if (!selection) return std::nullopt;
  const NodePtr joined = selection->join(node_of(self));
  if (!values.defined())
    return call.give(reshape(take_rows(joined, selection->dim, selection->index), selection->sizes),
                     selected_strides(call, *selection));
  if (!at::is_expandable_to(values.sizes(), selection->sizes)) return std::nullopt;
  Shape rows = selection->joined;
  rows[selection->dim] = selection->index->sizes[0];
  const NodePtr each = expand(on_device(node_of(values), self.device()), selection->sizes);
  return call.give(
      selection->split(put_rows(joined, {selection->dim, selection->index, reshape(each, rows),
                                         call["accumulate"].toBool()})));
}

/// For `masked_select` and `masked_scatter_`.
Results index_by_mask(const RuleCall& call, const at::Tensor& self) {
  const at::Tensor mask = call.tensor("mask");
  if (mask.scalar_type() != at::kBool || !at::is_expandable_to(mask.sizes(), self.sizes()))
    return std::nullopt;
  const NodePtr positions = positions_in(expand(node_of(mask), self.sizes()));
  const NodePtr flat = flattened(node_of(self));
  const at::Tensor source = call.tensor("source");
  if (!source.defined()) return call.give(take_rows(flat, 0, positions));
  if (source.dtype() != self.dtype() || source.numel() < positions->sizes[0]) return std::nullopt;
  const NodePtr values = narrow(flattened(node_of(source)), 0, {0, positions->sizes[0]});
  return call.give(reshape(put_rows(flat, {0, positions, values}), self.sizes()));
}

Results nonzero(const RuleCall& call, const at::Tensor& self) {
  const NodePtr positions = positions_in(node_of(self));
  std::vector<NodePtr> columns;
  for (const int64_t stride : row_major_strides(self.sizes())) {
    columns.push_back(elementwise({reshape(positions, {positions->sizes[0], 1})}, at::kLong,
                                  [stride, size = self.size(std::ssize(columns))](const Tiles& in) {
                                    return in[0].div(stride, "trunc").remainder_(size);
                                  }));
  }
  return call.give(concatenate(columns, 1), {1, std::max<int64_t>(positions->sizes[0], 1)});
}

/// For `index_select`, `index_add`, `index_copy` and `index_fill_`.
Results index_along_dim(const RuleCall& call, const at::Tensor& self) {
  const at::Tensor index = call.tensor("index");
  if (index.dim() > 1 || index.numel() == 0 || !is_index(index)) return std::nullopt;
  const int64_t dim = at::maybe_wrap_dim(call["dim"].toInt(), self.dim());
  // Only `index_fill_` counts negative indices from the end.
  if (!call["value"].isNone() &&
      require_indices(node_of(index), {INT64_MIN, self.size(dim)}, self.size(dim)).begin < 0)
    return std::nullopt;
  const NodePtr rows = row_numbers(index, self.size(dim));
  const at::Tensor source = call.tensor("source");
  if (call.name() == "index_select") return call.give(take_rows(node_of(self), dim, rows));
  Shape sizes(self.sizes());
  sizes[dim] = index.numel();
  if (call["value"].isScalar()) {
    const NodePtr values = constant(sizes, self.options(), call["value"].toScalar());
    return call.give(put_rows(node_of(self), {dim, rows, values}));
  }
  if (!source.defined()) return std::nullopt;
  if (source.sizes() != at::IntArrayRef(sizes) || source.dtype() != self.dtype())
    return std::nullopt;
  if (call["alpha"].isNone())
    return call.give(put_rows(node_of(self), {dim, rows, node_of(source)}));
  const NodePtr values =
      elementwise({node_of(source)}, self.scalar_type(),
                  [alpha = call["alpha"].toScalar()](const Tiles& in) { return in[0] * alpha; });
  return call.give(put_rows(node_of(self), {dim, rows, values, true}));
}

}  // namespace

Demand embedding_demand(const RuleCall& call) {
  const at::Tensor table = call.tensor(0);
  const int64_t rows = call.is_backward() ? call["num_weights"].toInt() : call.tensor(1).numel();
  return {table.dim() == 0 ? 0 : bytes_of({rows, table.size(-1)}, table)};
}

Results embedding(const RuleCall& call) {
  const at::Tensor table = call.tensor(0);
  const at::Tensor indices = call.tensor("indices");
  if (!is_index(indices) || indices.numel() == 0 || table.numel() == 0) return std::nullopt;
  const int64_t width = table.size(-1);
  if (!call.is_backward()) {
    if (table.dim() != 2) return std::nullopt;
    Shape sizes(indices.sizes());
    sizes.push_back(width);
    return call.give(
        reshape(take_rows(node_of(table), 0, row_numbers(indices, table.size(0))), sizes));
  }
  if (call["scale_grad_by_freq"].toBool()) return std::nullopt;
  const int64_t rows = call["num_weights"].toInt();
  const Put put{0, row_numbers(indices, rows), reshape(node_of(table), {indices.numel(), width}),
                true, call["padding_idx"].toInt()};
  const Sharding& shared = put.values->sharding;
  return call.give(shared.is_split() && shared.split.dim == 0
                       ? sum_shared_rows({rows, width}, put)
                       : put_rows(constant({rows, width}, table.options(), 0), put));
}

Results indexing(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  if (self.numel() == 0 || self.dim() == 0) return std::nullopt;
  if (call.name() == "nonzero") return nonzero(call, self);
  if (!call["indices"].isNone()) return index_by_tensors(call, self);
  return call["mask"].isNone() ? index_along_dim(call, self) : index_by_mask(call, self);
}

}  // namespace aliquot::tiles
