// Operators that make, fill, copy and join tensors. None of them moves a byte of a tiled one.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>

#include "tiles/joins.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

/// `base`, with what the call's arguments say instead. Empty unless they ask for a dense tensor.
std::optional<at::TensorOptions> options_asked(const RuleCall& call, at::TensorOptions base) {
  if (!call["layout"].isNone() && call["layout"].toLayout() != at::kStrided) return std::nullopt;
  if (call["pin_memory"].isBool() && call["pin_memory"].toBool()) return std::nullopt;
  if (!call["dtype"].isNone()) base = base.dtype(call["dtype"].toScalarType());
  if (!call["device"].isNone()) base = base.device(call["device"].toDevice());
  if (base.device().is_meta() || c10::isQIntType(c10::typeMetaToScalarType(base.dtype())))
    return std::nullopt;
  // With the index of the current device, where none was given.
  return at::empty({0}, base).options();
}

at::MemoryFormat format_asked(const RuleCall& call, at::MemoryFormat otherwise) {
  const c10::IValue& format = call["memory_format"];
  return format.isNone() ? otherwise : format.toMemoryFormat();
}

}  // namespace

Demand allocation_demand(const RuleCall& call) {
  const c10::IValue& dtype = call["dtype"];
  const size_t element =
      dtype.isNone() ? c10::get_default_dtype().itemsize() : c10::elementSize(dtype.toScalarType());
  return {c10::multiply_integers(call["size"].toDimVector()) * static_cast<int64_t>(element)};
}

Results allocation(const RuleCall& call) {
  const std::optional<at::TensorOptions> options = options_asked(call, {});
  const Shape sizes = call["size"].toDimVector();
  const Shape strides = call["stride"].isNone()
                            ? strides_in(format_asked(call, at::MemoryFormat::Contiguous), sizes)
                            : call["stride"].toDimVector();
  if (!options || strides.size() != sizes.size()) return std::nullopt;
  const Shape dense = dense_strides(sizes, memory_order(strides));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] < 1 || (sizes[dim] > 1 && strides[dim] != dense[dim])) return std::nullopt;
  }
  return call.give(constant(sizes, *options, 0), strides);
}

Results fill(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  const c10::IValue& value = call["value"];
  if (value.isTensor() && value.toTensor().dim() > 0) return std::nullopt;
  if (value.isTensor())
    return call.give(expand(on_device(call.node("value"), self.device()), self.sizes()));
  return call.give(constant(self.sizes(), self.options(), value.isNone() ? 0 : value.toScalar()));
}

Results copy(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  if (const at::Tensor source = call.tensor("src"); source.defined()) {
    if (!at::is_expandable_to(source.sizes(), self.sizes())) return std::nullopt;
    at::assert_no_internal_overlap(self);
    return call.give(expand(on_device(node_of(source), self.device()), self.sizes()));
  }
  const std::optional<at::TensorOptions> options = options_asked(call, self.options());
  if (!options) return std::nullopt;
  const at::MemoryFormat format = format_asked(call, at::MemoryFormat::Preserve);
  const Shape strides = format != at::MemoryFormat::Preserve ? strides_in(format, self.sizes())
                        : self.is_non_overlapping_and_dense()
                            ? Shape(self.strides())
                            : Shape(at::infer_dense_strides(self.sizes(), self.strides()));
  return call.give(cast(on_device(node_of(self), options->device()),
                        c10::typeMetaToScalarType(options->dtype())),
                   strides);
}

Demand cat_demand(const RuleCall& call) {
  Demand demand;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    demand.result += bytes_of(tensor.sizes(), tensor);
  });
  return demand;
}

Results cat(const RuleCall& call) {
  const std::vector<at::Tensor> tensors = call["tensors"].toTensorVector();
  Tiles miniatures;
  for (const at::Tensor& tensor : tensors) miniatures.push_back(miniature(tensor, 0));
  const at::Tensor small = at::cat(miniatures, call["dim"].toInt());
  const int64_t dim = at::maybe_wrap_dim(call["dim"].toInt(), small.dim());
  std::vector<NodePtr> nodes;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    nodes.push_back(cast(node_of(tensor), small.scalar_type()));
    for (int64_t other = 0; other < small.dim(); ++other) {
      TORCH_CHECK(other == dim || tensor.size(other) == nodes.front()->sizes[other],
                  "Sizes of tensors must match except in dimension ", dim, ", but they are ",
                  at::IntArrayRef(nodes.front()->sizes), " and ", tensor.sizes());
    }
  }
  if (nodes.empty()) return std::nullopt;
  const NodePtr joined = concatenate(nodes, dim);
  return call.give(joined, strides_like(joined->sizes, small));
}

}  // namespace aliquot::tiles
