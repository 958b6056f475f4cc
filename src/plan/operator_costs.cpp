#include "plan/operator_costs.h"

#include <ATen/ops/full.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "graph/costs.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "plan/measure.h"
#include "plan/meta_results.h"

namespace aliquot {
namespace {

/// A CPU runs Python, the dispatcher and the layers between operators. A GPU is given its
/// kernels ahead, so that only a short one waits for that.
constexpr double kSecondsBetweenOperators = 1.5e-5;
constexpr double kLongestTimed = 0.5;
constexpr double kSecondsForTiming = 20;
constexpr int64_t kLargestTimed = 512 * kMiB;

/// A tensor with the geometry of `tensor`, and values that make no kernel slow or fail.
at::Tensor real_like(const at::Tensor& tensor, at::Device device) {
  if (is_wrapped_number(tensor)) return tensor;
  if (!tensor.is_floating_point()) return tensor.to(device, tensor.scalar_type(), false, true);
  const int64_t span = span_bytes(tensor, at::kByte);
  return at::full({span}, 0.25, tensor.options().device(device))
      .as_strided(tensor.sizes(), tensor.strides());
}

/// `work_of`, which knows torch's own operators; or that of bitsandbytes' 4-bit matmul. For more
/// than a few rows, that dequantises its whole weight and calls `linear`, on a GPU too.
std::pair<OperatorWork, int64_t> work_and_dequantised(const Call& call, Arguments arguments) {
  OperatorWork work = work_of(call, arguments);
  if (call.name() != "bitsandbytes::gemm_4bit") return {work, 0};
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& result = call.results()[0].toTensor();
  const int64_t weights = input.size(-1) * result.size(-1);
  const auto named = [&](const char* name) {
    return arguments[call.op.schema().argumentIndexWithName(name).value()];
  };
  const int64_t scales = named("absmax_8bit").isTensor() ? weights / named("blocksize").toInt() : 0;
  const int64_t bytes = weights * input.element_size() + scales * int64_t{sizeof(float)};
  work.flops = 2 * static_cast<double>(result.numel()) * static_cast<double>(input.size(-1));
  work.bytes += 2 * bytes;
  return {work, bytes};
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

std::pair<double, int64_t> OperatorCosts::of(const Call& call, Arguments arguments) {
  const auto [work, dequantised] = work_and_dequantised(call, arguments);
  double seconds = work.flops / hardware_.cluster.flops +
                   static_cast<double>(work.bytes) / hardware_.cluster.memory_bandwidth;

  if (hardware_.here && call.info.is_aten && seconds > kSecondsBetweenOperators &&
      seconds < kLongestTimed && bytes_in(arguments) + bytes_in(call.results()) < kLargestTimed) {
    const auto [entry, fresh] = timed_.try_emplace(signature_of(call.op, arguments));
    if (const auto start = Clock::now(); fresh && seconds_spent_ < kSecondsForTiming) {
      entry->second = time(call.op, arguments);
      seconds_spent_ += seconds_since(start);
    }
    seconds = entry->second.value_or(seconds);
  }
  if (!hardware_.device.is_cpu()) return {std::max(seconds, kSecondsBetweenOperators), dequantised};
  return {seconds + kSecondsBetweenOperators, work.cpu_scratch_bytes + dequantised};
}

}  // namespace aliquot
