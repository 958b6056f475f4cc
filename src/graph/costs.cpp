#include "graph/costs.h"

namespace aliquot {
namespace {

double flops_of(const Call& call, ConstArguments arguments) {
  const bool backward = call.name().ends_with("_backward");
  // A backward operator takes the result's gradient, and then the forward one's arguments.
  const size_t first = backward ? 1 : 0;
  const auto tensor = [&](size_t i) { return arguments[i].toTensor(); };
  const auto result = [&] { return backward ? tensor(0) : call.results()[0].toTensor(); };
  const auto elements = [](const at::Tensor& each) { return static_cast<double>(each.numel()); };
  const auto size = [](const at::Tensor& each, int64_t dim) {
    return static_cast<double>(each.size(dim));
  };
  const auto matmul = [&](size_t left) { return 2 * elements(result()) * size(tensor(left), -1); };
  const auto convolution = [&](bool transposed) {
    const at::Tensor weight = tensor(first + 1);
    return 2 * elements(transposed ? tensor(first) : result()) * elements(weight) /
           std::max(1.0, size(weight, 0));
  };
  const auto attention = [&] {
    return (backward ? 10 : 4) * elements(tensor(first)) * size(tensor(first + 1), -2);
  };
  switch (call.info.cost) {
    case CostRule::kMatmul:
      return matmul(0);
    case CostRule::kAddMatmul:
      return matmul(1);
    case CostRule::kGroupedMatmul:
      // Two matrices are cut into groups along the dimension that is summed.
      return matmul(0) / (tensor(0).dim() == 2 && tensor(1).dim() == 2 ? size(result(), 0) : 1);
    case CostRule::kConvNd:
      return convolution(false);
    case CostRule::kConvTransposeNd:
      return convolution(true);
    case CostRule::kConvolution: {
      // Backward's last argument says whether the input and the weight want gradients.
      const auto wanted = [&](size_t i) { return int{arguments.back().toListRef()[i].toBool()}; };
      return (backward ? wanted(0) + wanted(1) : 1) * convolution(arguments[first + 6].toBool());
    }
    case CostRule::kAttention:
      return attention();
    case CostRule::kCpuFlashAttention:
      return attention() / (/*is_causal*/ arguments[backward ? 7 : 4].toBool() ? 2 : 1);
    case CostRule::kRnnLayer:
      return (backward ? 4 : 2) * (elements(tensor(1)) + elements(tensor(2))) *
             elements(tensor(0)) / size(tensor(0), -1);
    default:
      return 0;
  }
}

}  // namespace

Speeds speeds_of(at::Device device) {
  return device.is_cpu() ? Speeds{5e10, 1e10, 2e9, 5e-6} : Speeds{2e14, 1e12, 2e10, 5e-6};
}

int64_t bytes_in(ConstArguments arguments) {
  size_t bytes = 0;
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    if (is_plain(tensor)) bytes += std::min(tensor.nbytes(), tensor.storage().nbytes());
  });
  return static_cast<int64_t>(bytes);
}

OperatorWork work_of(const Call& call, ConstArguments arguments) {
  const CostRule rule = call.info.cost;
  if (rule == CostRule::kAllocation) return {};
  const int64_t written = bytes_in(call.results());
  const bool lookup = rule == CostRule::kLookup || rule == CostRule::kEmbedding;
  const int64_t read = lookup ? written : bytes_in(arguments);
  OperatorWork work{flops_of(call, arguments), read + written};
  if (rule == CostRule::kConvolution) {
    // oneDNN copies a convolution's tensors to a layout of its own, and its results back.
    work.cpu_scratch_bytes =
        call.name().ends_with("_backward") ? bytes_in(arguments.first(2)) : std::max(read, written);
  }
  return work;
}

}  // namespace aliquot
