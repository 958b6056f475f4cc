#include "engine/train_step.h"

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "graph/intercept.h"
#include "graph/scaled_backward.h"

namespace aliquot {
namespace {

constexpr const char* kCall = "aliquot.train_step()";

struct Tally {
  double loss = 0;
  double count = 0;
  int64_t means = 0;
  int64_t sums = 0;
};

void clear_gradients(Runtime& runtime) {
  const Weights& weights = runtime.binding().weights();
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    weights.tensor(parameter).mutable_grad().reset();
  }
  runtime.gradients_cleared();
}

void check(const Loss& loss) {
  check_loss(loss.value);
  if (loss.count && !(*loss.count >= 0 && std::isfinite(*loss.count))) {
    fail("loss_fn returned a count of ", *loss.count, "; it must be 0 or more");
  }
}

/// The total count is not known until the end, and a sum's gradient may overflow fp16. So backward
/// runs on the sum over a typical count, which the ranks agree on.
double agree_on_divisor(Runtime& runtime, double own_count) {
  if (!runtime.binding().traits().loss_scaled) return 1;
  const std::vector<double> counts = runtime.binding().shards().meet(kCall, own_count);
  // A power of two, so that dividing by it rounds nothing.
  return std::exp2(std::ilogb(std::max(1.0, *std::max_element(counts.begin(), counts.end()))));
}

}  // namespace

void check_loss(const at::Tensor& loss) {
  if (loss.defined() && loss.numel() == 1) return;
  fail("loss_fn must return one number, or (sum, count); it returned ",
       loss.defined() ? concat("a tensor of shape ", loss.sizes()) : "no tensor");
}

double train_step(Runtime& runtime, size_t micro_batches,
                  const std::function<Loss(size_t)>& loss_of, const std::function<void()>& step) {
  intercept_this_thread();
  const c10::AutoGradMode with_gradients(true);
  clear_gradients(runtime);
  Tally own;
  at::Tensor total;
  double divisor = micro_batches == 0 ? agree_on_divisor(runtime, 0) : 1;
  for (size_t index = 0; index < micro_batches; ++index) {
    const Loss loss = loss_of(index);
    check(loss);
    const double count = loss.count.value_or(1);
    ++(loss.count ? own.sums : own.means);
    if (index == 0) divisor = agree_on_divisor(runtime, count);
    // A mean over nothing, multiplied back into a sum, is NaN.
    if (count == 0 && !(loss.value.requires_grad() && loss.value.isfinite().item<bool>())) continue;
    own.count += count;
    const at::Tensor value = loss.value.detach().to(at::kDouble).reshape({});
    total = total.defined() ? total.add(value) : value;
    const at::Tensor seed = at::full_like(loss.value, 1 / divisor);
    watch_seed(loss.value, seed);
    torch::autograd::backward({loss.value}, {seed});
  }
  if (total.defined()) own.loss = total.item<double>();

  Tally all;
  const std::vector<Tally> tallies = runtime.binding().shards().meet(kCall, own);
  for (const Tally& tally : tallies) {
    all = {all.loss + tally.loss, all.count + tally.count, all.means + tally.means,
           all.sums + tally.sums};
  }
  if (all.means > 0 && all.sums > 0) {
    fail(
        "loss_fn returned a mean for some micro-batches and (sum, count) for others; use one form");
  }
  if (all.count > 0) {
    runtime.scale_gradients(static_cast<double>(tallies.size()) * divisor / all.count, kCall);
    step();
  }
  clear_gradients(runtime);
  return all.count > 0 ? all.loss / all.count : std::nan("");
}

}  // namespace aliquot
