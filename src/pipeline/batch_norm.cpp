#include "pipeline/batch_norm.h"

#include <ATen/ops/zeros_like.h>

#include "internals/keys.h"

namespace aliquot {

WholeBatchStatistics::WholeBatchStatistics(const NamedTensors& buffers)
    : Layer(Place::kBatchStatistics) {
  for (const auto& [name, buffer] : buffers) {
    if (name.ends_with("num_batches_tracked")) counters_[storage_id(buffer)] = false;
  }
}

void WholeBatchStatistics::run(Call& call, const Next& next) {
  if (call.name() == "aten::add_") {
    const auto counter = counters_.find(storage_id(call.arguments().front().toTensor()));
    if (counter != counters_.end() && std::exchange(counter->second, true))
      return call.finish({call.arguments().front()});
  }
  const bool tracks = call.name() == "aten::batch_norm" &&
                      std::ranges::count(call.operands(), Usage::kStatistic, &Operand::usage) == 2;
  tracks ? normalise(call, next) : next(call);
}

// batch_norm(input, weight, bias, running_mean, running_var, training, momentum, ...)
void WholeBatchStatistics::normalise(Call& call, const Next& next) {
  const Arguments arguments = call.rewrite();
  const at::Tensor input = arguments[0].toTensor();
  if (input.numel() == 0) return next(call);
  const at::Tensor running = arguments[3].toTensor();
  const RunningMoments fresh{running, arguments[4].toTensor(), arguments[6].toDouble()};
  // With a momentum of 1 the kernel leaves this micro-batch's own statistics in the running ones.
  const at::Tensor mean = at::zeros_like(running);
  const at::Tensor variance = at::zeros_like(running);
  arguments[3] = mean;
  arguments[4] = variance;
  arguments[6] = 1.0;
  next(call);

  const Unintercepted plain;
  RunningMoments& moments = moments_.try_emplace(tensor_id(running), fresh).first->second;
  const auto count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  const at::Tensor squares = variance.to(at::kDouble) * (count - 1);
  if (moments.count == 0) {
    moments.mean = mean.to(at::kDouble);
    moments.squares = squares;
  } else {
    const at::Tensor shift = mean.to(at::kDouble) - moments.mean;
    const double share = count / (moments.count + count);
    moments.mean = moments.mean + shift * share;
    moments.squares = moments.squares + squares + shift.square() * (moments.count * share);
  }
  moments.count += count;
}

void WholeBatchStatistics::commit() {
  const at::NoGradGuard no_grad;
  for (const auto& [key, moments] : std::exchange(moments_, {})) {
    const auto& [running_mean, running_variance, momentum, count, mean, squares] = moments;
    running_mean.copy_(running_mean * (1 - momentum) + mean * momentum);
    running_variance.copy_(running_variance * (1 - momentum) + squares / (count - 1) * momentum);
  }
}

}  // namespace aliquot
