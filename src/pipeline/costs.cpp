#include "pipeline/costs.h"

#include "internals/tensors.h"

namespace aliquot {
namespace {

double elements_of(const at::Tensor& tensor) {
  return static_cast<double>(tensor.numel());
}

/// Half of it, really: multiplications alone.
double count_products(const ProgramCall& call, const std::vector<at::Tensor>& weights,
                      const at::Tensor& result) {
  const std::string_view name = std::string_view(call.name).substr(call.name.find("::") + 2);
  const auto operand = [&](size_t i) -> auto& {
    return call.operands.at(i).tensor;
  };
  const auto last = [&](size_t i, int64_t dim = -1) {
    return operand(i).dim() >= -dim ? static_cast<double>(operand(i).size(dim)) : 1;
  };
  if (name == "linear" || name == "matmul" || name == "mm" || name == "bmm") {
    return elements_of(result) * last(0);
  }
  if (name == "addmm" || name == "baddbmm") return elements_of(result) * last(1);
  if (name == "scaled_dot_product_attention") return 2 * elements_of(operand(0)) * last(1, -2);
  if (name.starts_with("conv") && call.operands.size() > 1 && operand(1).numel() > 0) {
    return elements_of(name.starts_with("conv_transpose") ? operand(0) : result) *
           elements_of(operand(1)) / static_cast<double>(operand(1).size(0));
  }
  if (name.starts_with("embedding") || call.converts || call.operands.size() == weights.size() ||
      operand(0).numel() == 0) {
    return 0;
  }
  // Recurrent layers, einsum and the like: each matrix meets each row of the input.
  double matrices = 0;
  for (const at::Tensor& weight : weights) matrices += weight.dim() > 1 ? elements_of(weight) : 0;
  return result.dim() > 0 && result.numel() > 0
             ? matrices * elements_of(result) / static_cast<double>(result.size(-1))
             : 0;
}

}  // namespace

Speeds speeds_of(at::Device device) {
  return device.is_cpu() ? Speeds{5e10, 1e10, 2e9, 5e-6} : Speeds{2e14, 1e12, 2e10, 5e-6};
}

double estimate_seconds(const ProgramCall& call, const std::vector<at::Tensor>& weights,
                        Arguments results, const Speeds& speeds) {
  at::Tensor first;
  double bytes = 0;
  for_each_tensor(results, [&](size_t, const at::Tensor& result) {
    if (!first.defined()) first = result;
    bytes += elements_of(result) * static_cast<double>(result.itemsize());
  });
  if (!first.defined()) return 0;
  for (const auto& [tensor, written] : call.operands) {
    if (call.converts && storage_id(tensor) == storage_id(first)) return 0;
    if (call.name.starts_with("aten::embedding") && !tensor.requires_grad()) continue;
    bytes += elements_of(tensor) * static_cast<double>(tensor.itemsize());
  }
  const bool frozen = !weights.empty() && !weights.front().requires_grad();
  const int passes = !first.requires_grad() ? 1 : frozen ? 2 : 3;
  return passes * (2 * count_products(call, weights, first) / speeds.flops +
                   bytes / speeds.memory_bytes + speeds.seconds_a_call);
}

}  // namespace aliquot
