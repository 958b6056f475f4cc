#include "optim/compute.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>

namespace aliquot {
namespace {

UpdateItem item_at(const UpdateOperands& of, Range range) {
  const auto moment = [&](int i) { return elements_at({of.moments.at(i)}, range.begin).stored; };
  return {of.update,
          elements_at(of.weights, range.begin),
          elements_at(of.gradients, range.begin),
          {moment(0), moment(1), moment(2), of.origin + range.begin},
          range.size()};
}

Squares run_item(const Kernels& kernels, const UpdateItem& item) {
  return kernels.update(item.update, item.weights, item.gradients, item.moments, item.size);
}

/// For Rule::kByteAdam, which ATen's operators do not have.
void run_on_cpu_copies(const UpdateOperands& operands) {
  const auto tensors = [](auto& of) {
    return std::array{&of.weights.stored, &of.weights.low_bits, &of.moments.at(0),
                      &of.moments.at(1),  &of.gradients.stored, &of.gradients.low_bits};
  };
  constexpr size_t kWritten = 4;
  UpdateOperands here = operands;
  for (at::Tensor* tensor : tensors(here)) {
    if (tensor->defined()) *tensor = tensor->cpu();
  }
  run_item(*supported_kernels().front(), item_at(here, {0, here.weights.stored.numel()}));
  for (size_t i = 0; i < kWritten; ++i) {
    if (tensors(here).at(i)->defined()) tensors(operands).at(i)->copy_(*tensors(here).at(i));
  }
}

/// Gives the two sums of Rule::kLambMeasure on the device, and otherwise nothing.
at::Tensor run_with_aten(const UpdateOperands& operands) {
  return with_rule(operands.update.rule, [&]<Rule kRule>() {
    if constexpr (kRule == Rule::kByteAdam) {
      run_on_cpu_copies(operands);
    } else {
      const at::Tensor weight = widen(operands.weights);
      auto moments = operands.moments;
      const at::Tensor direction = advance<kRule>(
          operands.update, weight, widen(operands.gradients), moments[0], moments[1], moments[2]);
      for (int i = 0; i < moment_count(kRule); ++i) operands.moments.at(i).copy_(moments.at(i));
      if (kRule == Rule::kLambMeasure) return sums_of_squares({{{weight}}, {{direction}}});
      assign(operands.weights, descend(operands.update, weight, direction));
    }
    return at::Tensor();
  });
}

}  // namespace

std::vector<Squares> compute_updates(const std::vector<UpdateOperands>& all,
                                     const at::Tensor& factor) {
  struct Chunk {
    size_t of;
    Range range;
    Squares squares = {};
  };
  std::vector<Chunk> chunks;
  std::vector<UpdateItem> launched;
  std::vector<size_t> measured;
  std::vector<at::Tensor> measures;
  for (size_t i = 0; i < all.size(); ++i) {
    const at::Tensor& weights = all[i].weights.stored;
    if (kernels_for(weights) != nullptr) {
      for (const Range range : split({0, weights.numel()}, kChunk)) chunks.push_back({i, range});
    } else if (device_kernels_for(weights) != nullptr && all[i].update.rule != Rule::kLambMeasure) {
      launched.push_back(item_at(all[i], {0, weights.numel()}));
    } else if (at::Tensor sums = run_with_aten(all[i]); sums.defined()) {
      measured.push_back(i);
      measures.push_back(std::move(sums));
    }
  }
  in_launches(launched, [&](const LaunchList<UpdateItem>& list, int64_t) {
    const at::Device device = all.front().weights.stored.device();
    const c10::DeviceGuard guard(device);
    device_kernels(device)->update(current_queue(device), list,
                                   factor.defined() ? factor.const_data_ptr<double>() : nullptr);
  });

  // Chunks differ in size, so threads take the next one rather than a fixed share.
  std::atomic<size_t> next = 0;
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t, int64_t) {
    for (size_t index = next++; index < chunks.size(); index = next++) {
      Chunk& chunk = chunks[index];
      chunk.squares = run_item(*chosen_kernels(), item_at(all[chunk.of], chunk.range));
    }
  });
  std::vector<Squares> squares(all.size());
  for (const Chunk& chunk : chunks) squares[chunk.of] += chunk.squares;
  if (measures.empty()) return squares;
  const at::Tensor here = at::stack(measures).cpu();
  const auto* sums = here.const_data_ptr<double>();
  for (size_t i = 0; i < measured.size(); ++i)
    squares[measured[i]] = {sums[2 * i], sums[2 * i + 1]};
  return squares;
}

}  // namespace aliquot
