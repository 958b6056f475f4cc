// Sharding rules for operators that are independent along the sharded dimension.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones_like.h>

#include "base/transformed.h"
#include "tensor/rules.h"
#include "tensor/sharded_activation.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

/// False if the call has a list of tensors, or one that is not strided.
bool has_simple_operands(const SplitCall& call) {
  return std::ranges::all_of(call.original().operands(), [&](const Operand& each) {
    return call.given(each.position).isTensor() && each.tensor.layout() == at::kStrided &&
           !each.tensor.is_nested();
  });
}

/// The result's dimension order. Nothing unless it is strided, on that device, in a plain format.
std::optional<DimOrder> result_order(const SplitCall& call, c10::IntArrayRef sizes,
                                     const std::vector<at::Tensor>& operands) {
  const c10::IValue& device = call.given("device");
  const c10::IValue& layout = call.given("layout");
  if ((!device.isNone() && device.toDevice() != operands.front().device()) ||
      (!layout.isNone() && layout.toLayout() != at::kStrided)) {
    return std::nullopt;
  }
  const auto format = call.given("memory_format").toOptional<at::MemoryFormat>();
  if (call.name() == "masked_fill" || format == at::MemoryFormat::Contiguous)
    return contiguous_order(std::ssize(sizes));
  if (format && format != at::MemoryFormat::Preserve) return std::nullopt;
  return pointwise_order(sizes, operands);
}

/// The dimensions that the call works along; all of them if it names none.
c10::DimVector dims_of_call(const SplitCall& call, int64_t dims) {
  const c10::IValue& given = call.given("dim");
  c10::DimVector named = given.isIntList() ? given.toDimVector() : c10::DimVector();
  if (given.isInt()) named = {given.toInt()};
  for (int64_t& dim : named) dim = c10::maybe_wrap_dim(dim, dims);
  return named.empty() ? contiguous_order(dims) : named;
}

bool sum_across_ranks(SplitCall& call, const Split& split) {
  const at::Tensor input = call.tensor(0);
  // A half-precision partial sum would be rounded once more than in torch.
  if ((call.name() != "sum" && call.name() != "mean") || !call.given("dtype").isNone() ||
      (input.scalar_type() != at::kFloat && input.scalar_type() != at::kDouble) ||
      !call.fit(0, split)) {
    return false;
  }
  at::Tensor term = call.run();
  if (call.name() == "mean") {
    term = term * (static_cast<double>(split.length(call.tp_group().rank())) /
                   static_cast<double>(total_length(split)));
  }
  return call.finish({call.tp_group().sum(term)});
}

}  // namespace

bool split_pointwise(SplitCall& call) {
  const std::span<const Operand> given = call.original().operands();
  const c10::FunctionSchema& schema = call.original().op.schema();
  if (!has_simple_operands(call) || schema.returns().size() != 1 ||
      schema.returns().front().type()->kind() != c10::TypeKind::TensorType) {
    return false;
  }
  const std::vector<at::Tensor> operands = transformed(given, &Operand::tensor);
  c10::DimVector sizes;
  std::optional<Split> split;
  for (const at::Tensor& operand : operands) {
    sizes = at::infer_size_dimvector(sizes, operand.sizes());
    if (split) continue;
    split = call.split_of(operand);
    if (split) split->dim -= static_cast<int>(operand.dim());
  }
  const at::Tensor& self = operands.front();
  const std::optional<SplitWeight> weight = SplitWeight::find(self);
  const auto is_writable = [&] {
    return call.split_of(self) && self.sizes() == c10::IntArrayRef(sizes) &&
           (weight ? !is_recorded(self) : can_write_part(self));
  };
  const std::optional<DimOrder> order = result_order(call, sizes, operands);
  if (!split || !order || (schema.is_mutable() && !is_writable())) return false;

  for (const auto& [operand, position, usage, tag] : given) {
    // A saved view of a replicated operand, such as dropout's noise, would keep all of it alive.
    const bool copy = c10::GradMode::is_enabled() && !operand.requires_grad() &&
                      operand.sizes() == c10::IntArrayRef(sizes) &&
                      operand.is_non_overlapping_and_dense() && !call.split_of(operand);
    const at::Tensor fitted = call.fit(operand, stretched(*split, split->dim + operand.dim()));
    call.set(position, copy ? fitted.clone() : fitted);
  }
  if (!schema.is_mutable()) {
    const at::Tensor result = call.run();
    return call.finish(
        {call.from_local(result, stretched(*split, split->dim + result.dim()), order)});
  }
  // Another operand may share the storage of `self`, and have all-gathered it.
  if (!is_writable()) return false;
  call.run();
  weight ? weight->note_write() : note_write(self);
  return call.finish({self});
}

/// Draws the full mask, so that the random numbers are those of an unsharded model.
bool split_native_dropout(SplitCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Split> split = call.split_of(input);
  if (!split) return false;
  const auto [noise, mask] = at::native_dropout(at::ones_like(input), call.given(1).toDouble(),
                                                call.given(2).toOptional<bool>());
  const at::Tensor result = call.fit(input, *split) * call.fit(noise, *split).clone();
  return call.finish({call.from_local(result, *split, order_of(noise.strides())), mask});
}

bool split_along(SplitCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Split> split = call.split_of(input);
  const bool indexes = call.name() == "index_select";
  if (!split || !has_simple_operands(call)) return false;
  if (call.original().operands().size() != (indexes ? 2 : 1)) return false;
  const c10::DimVector dims = dims_of_call(call, input.dim());
  if (std::ranges::count(dims, split->dim) > 0) return sum_across_ranks(call, *split);
  if (!call.fit(0, *split) || (indexes && !call.fit(2, {-1}))) return false;
  torch::jit::Stack results = call.run_boxed();
  const auto before = std::ranges::count_if(dims, [&](int64_t dim) { return dim < split->dim; });
  replace_tensors(results, [&](size_t, const at::Tensor& result) {
    const int64_t dim = split->dim - (result.dim() < input.dim() ? before : 0);
    return call.from_local(result, stretched(*split, dim));
  });
  return call.finish(std::move(results));
}

bool split_norm(SplitCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Split> split = call.split_of(input);
  if (!split || !has_simple_operands(call)) return false;
  if (split->dim >= input.dim() - std::ssize(call.given(1).toListRef())) return false;
  for (const Operand& each : call.original().operands()) {
    if (!call.fit(each.position, each.position == 0 ? *split : Split{-1})) return false;
  }
  return call.finish({call.from_local(call.run(), *split)});
}

bool split_concatenation(SplitCall& call) {
  const bool stacks = call.name() == "stack";
  std::vector<at::Tensor> tensors = call.given(0).toTensorVector();
  std::optional<Split> lead;
  int64_t dims = 0;
  for (size_t i = 0; i < tensors.size() && !lead; ++i) {
    lead = call.split_of(tensors[i]);
    dims = tensors[i].dim();
  }
  if (!lead || !call.given(1).isInt()) return false;
  const int64_t along = c10::maybe_wrap_dim(call.given(1).toInt(), dims + (stacks ? 1 : 0));
  const bool lengthens = !stacks && along == lead->dim;
  Split joined = lengthens ? Split{lead->dim}
                           : stretched(*lead, lead->dim + (stacks && along <= lead->dim ? 1 : 0));
  for (at::Tensor& tensor : tensors) {
    // Torch ignores empty 1-D tensors, and an empty key/value cache is one.
    if (!stacks && tensor.dim() == 1 && tensor.numel() == 0) continue;
    const std::optional<Split> own = lengthens ? call.split_of(tensor) : lead;
    if (!own || own->dim != lead->dim || tensor.dim() != dims ||
        tensor.size(own->dim) != total_length(*own)) {
      return false;
    }
    tensor = call.fit(tensor, *own);
    if (!lengthens) continue;
    for (const Split::Run& run : own->runs) append_run(joined, run);
  }
  call.set(0, tensors);
  return call.finish({call.from_local(call.run(), joined)});
}

}  // namespace aliquot
