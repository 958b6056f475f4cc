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
  const OperatorWork work = work_of(call, arguments);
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
  if (!hardware_.device.is_cpu()) return {std::max(seconds, kSecondsBetweenOperators), 0};
  return {seconds + kSecondsBetweenOperators, work.cpu_scratch_bytes};
}

}  // namespace aliquot
