#include "engine/train_step.h"

#include <cmath>
#include <numeric>

#include "dispatch/intercept.h"

namespace aliquot {
namespace {

constexpr const char* kTrainStep = "aliquot.train_step()";

void clear_gradients(Runtime& runtime) {
  const Weights& weights = runtime.binding().weights();
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    weights.shown(parameter).mutable_grad().reset();
  }
  runtime.gradients_cleared();
}

/// Collective.
Tally add_up(Runtime& runtime, const Tally& own, const std::string& call) {
  const Stopwatch watch(runtime.binding().shards().times().wait);
  const std::vector<Tally> tallies = runtime.mesh()->meet(call, own);
  Tally all;
  for (int rank = 0; rank < std::ssize(tallies); ++rank) {
    if (runtime.mesh()->grid().place(rank).tensor > 0) continue;
    const Tally& tally = tallies[rank];
    all = {all.loss + tally.loss, all.count + tally.count, all.means + tally.means,
           all.sums + tally.sums, std::max(all.divisor, tally.divisor)};
  }
  if (all.means > 0 && all.sums > 0) {
    fail(
        "loss_fn returned a mean for some micro-batches and (sum, count) for others; use one form");
  }
  return all;
}

double mean_of(const Tally& all) {
  return all.count > 0 ? all.loss / all.count : std::nan("");
}

/// The shards hold the mean over their ranks of gradients that have `count` terms in all.
void step_on(Runtime& runtime, double count, const std::function<void()>& step) {
  if (count > 0) {
    const Mesh& mesh = *runtime.mesh();
    runtime.scale_gradients(mesh.grid().data_ranks(mesh.place().position) / count, kTrainStep);
    step();
  }
  clear_gradients(runtime);
}

std::function<void(double)> position_update(Runtime& runtime, const std::function<void()>& step) {
  return [&runtime, &step](double own) {
    const std::vector<double> counts = runtime.binding().shards().meet(kTrainStep, own);
    step_on(runtime, std::accumulate(counts.begin(), counts.end(), 0.0), step);
  };
}

}  // namespace

Executor& Runtime::executor() {
  if (executor_) return *executor_;
  const Schedule schedule = schedule_named(options_.schedule);
  if (keeper_) keeper_->whole_passes = schedule == Schedule::kGPipe && options_.pipeline > 1;
  executor_ = std::make_shared<Executor>(Executor::Setting{*binding_, *mesh_, arranged_.arrangement,
                                                           arranged_.stages, schedule,
                                                           options_.vertical_sync, keeper_.get()});
  return *executor_;
}

double train_step(Runtime& runtime, Work work, const std::function<void()>& step) {
  intercept_this_thread();
  const c10::AutoGradMode with_gradients(true);
  if (runtime.options().update_in_backward && work.count > 1) {
    fail(kTrainStep, " was given ", work.count,
         " micro-batches, but update_in_backward cannot add gradients up; give it one");
  }
  Executor& executor = runtime.executor();
  if (!executor.is_streaming()) clear_gradients(runtime);
  work.update = position_update(runtime, step);
  // The other ranks are waiting for this one's step, which all then skip.
  std::exception_ptr out_of_memory;
  if (!runtime.mesh()->splits_model() && !runtime.is_served() &&
      !runtime.options().update_in_backward &&
      !is_asynchronous(schedule_named(runtime.options().schedule))) {
    work.on_out_of_memory = [&] { out_of_memory = std::current_exception(); };
  }
  const Tally own = executor.train(work, kTrainStep);
  if (out_of_memory) clear_gradients(runtime);
  if (runtime.is_served()) {
    runtime.count_terms(own.count);
    step();
    clear_gradients(runtime);
    return mean_of(own);
  }
  const Tally all = add_up(runtime, own, kTrainStep);
  if (!is_asynchronous(schedule_named(runtime.options().schedule))) {
    step_on(runtime, all.count / all.divisor, step);
  }
  if (out_of_memory) std::rethrow_exception(out_of_memory);
  return mean_of(all);
}

double eval_step(Runtime& runtime, const Work& work) {
  intercept_this_thread();
  const at::NoGradGuard no_grad;
  const std::string call = "aliquot.eval_step()";
  return mean_of(add_up(runtime, runtime.executor().evaluate(work, call), call));
}

void drain(Runtime& runtime, const std::function<void()>& step, const std::string& call) {
  intercept_this_thread();
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode with_gradients(true);
  runtime.executor().drain({.update = position_update(runtime, step)}, call);
}

}  // namespace aliquot
