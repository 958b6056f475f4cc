#include "plan/operator_costs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/full.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "internals/tensors.h"
#include "plan/measure.h"
#include "plan/result_forms.h"

namespace aliquot {
namespace {

/// A CPU runs Python, the dispatcher and the interceptor between operators. A GPU is given its
/// kernels ahead, so that only a short one waits for that.
constexpr double kSecondsBetweenOperators = 1.5e-5;
constexpr double kLongestTimed = 0.5;
constexpr double kSecondsForTiming = 20;
constexpr int64_t kLargestTimed = 512 * kMiB;

int64_t bytes_in(Arguments arguments) {
  int64_t bytes = 0;
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    bytes += static_cast<int64_t>(
        std::min(tensor.numel() * tensor.itemsize(), tensor.storage().nbytes()));
  });
  return bytes;
}

double flops_of(std::string_view name, Arguments arguments, Arguments results) {
  const auto tensor = [&](size_t i) -> auto& {
    return arguments[i].toTensor();
  };
  const auto elements = [](const at::Tensor& each) { return static_cast<double>(each.numel()); };
  const auto products = [&](size_t left) {
    return 2 * elements(results[0].toTensor()) * static_cast<double>(tensor(left).size(-1));
  };
  if (name == "mm" || name == "bmm" || name == "mv") return products(0);
  if (name == "addmm" || name == "baddbmm") return products(1);
  if (name == "_grouped_mm") {
    // Two matrices are cut into groups along the dimension that is summed.
    const bool cut = tensor(0).dim() == 2 && tensor(1).dim() == 2;
    return products(0) / static_cast<double>(cut ? results[0].toTensor().size(0) : 1);
  }
  const bool backward = name.ends_with("_backward");
  const size_t first = backward ? 1 : 0;
  if (name == "convolution" || name == "convolution_backward") {
    const at::Tensor& output = backward ? tensor(0) : results[0].toTensor();
    const at::Tensor& weight = tensor(first + 1);
    int passes = backward ? 0 : 1;
    for (size_t i = 0; backward && i < 2; ++i)
      passes += arguments.back().toListRef()[i].toBool() ? 1 : 0;
    return 2 * passes * elements(arguments[first + 6].toBool() ? tensor(first) : output) *
           elements(weight) / static_cast<double>(std::max<int64_t>(1, weight.size(0)));
  }
  if (name.starts_with("_scaled_dot_product_flash_attention_for_cpu")) {
    const bool causal = arguments[backward ? 7 : 4].toBool();
    return (backward ? 10 : 4) * elements(tensor(first)) *
           static_cast<double>(tensor(first + 1).size(-2)) / (causal ? 2 : 1);
  }
  if (name.starts_with("mkldnn_rnn_layer")) {
    return (backward ? 4 : 2) * (elements(tensor(1)) + elements(tensor(2))) * elements(tensor(0)) /
           static_cast<double>(tensor(0).size(-1));
  }
  return 0;
}

int64_t bytes_moved(std::string_view name, Arguments arguments, Arguments results) {
  if (name.find("empty") != std::string_view::npos) return 0;
  const bool picks = name == "embedding" || name == "index" || name == "index_select" ||
                     name == "gather" || name.starts_with("nll_loss");
  return bytes_in(results) + (picks ? bytes_in(results) : bytes_in(arguments));
}

/// oneDNN copies a convolution's tensors to a layout of its own, and its results back.
int64_t scratch_on_cpu(std::string_view name, Arguments arguments, Arguments results) {
  if (name == "convolution") return std::max(bytes_in(arguments), bytes_in(results));
  if (name == "convolution_backward") return bytes_in(arguments.first(2));
  return 0;
}

/// Of the same form, with numbers that make no kernel slow or fail.
at::Tensor real_like(const at::Tensor& tensor, at::Device device) {
  if (is_wrapped_number(tensor)) return tensor;
  if (!tensor.is_floating_point()) return tensor.to(device, tensor.scalar_type(), false, true);
  const auto span =
      static_cast<int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
  return at::full({span}, 0.25, tensor.options().device(device))
      .as_strided(tensor.sizes(), tensor.strides());
}

}  // namespace

std::optional<double> OperatorCosts::time(const c10::OperatorHandle& op,
                                          Arguments arguments) const {
  try {
    return time_on_ranks(hardware_, [&]() -> Task {
      torch::jit::Stack real(arguments.begin(), arguments.end());
      replace_tensors(real, [&](size_t, const at::Tensor& tensor) {
        return real_like(tensor, hardware_.device);
      });
      set_devices(op.schema(), real, hardware_.device);
      return [&op, real] {
        torch::jit::Stack stack = real;
        op.callBoxed(stack);
      };
    });
  } catch (const std::exception&) {
    // The CPU's attention has no kernel on a GPU, for one.
    if (forget_error_) forget_error_();
    return std::nullopt;
  }
}

OperatorCosts::Cost OperatorCosts::of(const c10::OperatorHandle& op, Arguments arguments,
                                      Arguments results) {
  const std::string& whole_name = op.operator_name().name;
  const bool torchs = whole_name.starts_with("aten::");
  const std::string_view name = torchs ? std::string_view(whole_name).substr(6) : "";
  const int64_t moved = bytes_moved(name, arguments, results);
  double seconds = flops_of(name, arguments, results) / hardware_.cluster.flops +
                   static_cast<double>(moved) / hardware_.cluster.memory_bandwidth;

  if (hardware_.here && torchs && seconds > kSecondsBetweenOperators && seconds < kLongestTimed &&
      bytes_in(arguments) + bytes_in(results) < kLargestTimed) {
    const auto [entry, fresh] = timed_.try_emplace(signature_of(op, arguments));
    if (const auto start = Clock::now(); fresh && seconds_spent_ < kSecondsForTiming) {
      entry->second = time(op, arguments);
      seconds_spent_ += seconds_since(start);
    }
    seconds = entry->second.value_or(seconds);
  }
  if (!hardware_.device.is_cpu()) return {std::max(seconds, kSecondsBetweenOperators)};
  return {seconds + kSecondsBetweenOperators, scratch_on_cpu(name, arguments, results)};
}

}  // namespace aliquot
