#include "engine/passes.h"

#include <cmath>

#include "context/parallel.h"
#include "engine/scope.h"
#include "engine/state_options.h"
#include "gradients/layer.h"
#include "solver/tile_sizes.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

double mean_of(const LossTotals& all) {
  return all.count > 0 ? all.loss / all.count : std::nan("");
}

std::shared_ptr<tiles::Tiler> make_tiler(const ShardedModel& model, const Config& config,
                                         const std::shared_ptr<Tier>& swap_tier) {
  ShardedParams& params = model.params();
  const ActivationPolicy activations = activation_policy_of(config);
  // With neither, tiles serve only to share samples.
  const bool saves_memory = config.memory || config.tile_bytes;
  const auto workspace = std::make_shared<tiles::Workspace>(
      params.device(), saves_memory || activations.swap ? swap_tier : nullptr, model.rank() == 0);
  workspace->context = run_context_parallel(model.mesh());
  workspace->tile_bytes =
      config.tile_bytes.value_or(saves_memory ? 0 : context_tile_size(params.device().is_cpu()));
  workspace->recomputes = workspace->context && activations.recompute;
  workspace->stores_products = !saves_memory && activations == ActivationPolicy{};
  if (saves_memory)
    params.weights().residency().tile_units_over(
        tiled_units_over(params.shards().store(), workspace->tile_bytes));
  return tiles::Tiler::create(params, workspace);
}

std::shared_ptr<ActivationManager> make_manager(const ShardedModel& model, const Config& config,
                                                const std::shared_ptr<Tier>& swap_tier) {
  const ShardedParams& params = model.params();
  const ActivationPolicy activations = activation_policy_of(config);
  if (!config.memory && !config.tiling && activations == ActivationPolicy{}) return nullptr;
  const auto tiler = config.tiling ? make_tiler(model, config, swap_tier) : nullptr;
  auto manager = ActivationManager::create(params, model.mesh()->device(), activations,
                                           activations.swap ? swap_tier : nullptr, tiler);
  manager->whole_passes = config.pipeline.schedule == Schedule::kGPipe && config.pipeline.ranks > 1;
  return manager;
}

}  // namespace

Passes::Passes(ShardedModel& model, StepPolicy& policy, const Arranged& arranged,
               const Config& config, const std::shared_ptr<Tier>& swap_tier)
    : model_(model),
      policy_(policy),
      tensor_parallel_(run_tensor_parallel(model.shared_params(), model.mesh(),
                                           arranged.arrangement.placements,
                                           activation_policy_of(config).recompute)),
      experts_(arranged.experts.empty()
                   ? nullptr
                   : std::make_shared<ExpertParallel>(model.shared_params(), model.mesh(),
                                                      arranged.experts)),
      manager_(make_manager(model, config, swap_tier)),
      executor_(
          {model.params(), *model.mesh(), arranged.arrangement, arranged.stages,
           config.pipeline.schedule,
           config.steps<config::Delayed>() && std::get<config::Delayed>(config.step).vertical_sync,
           manager_.get(), tensor_parallel_.get(), experts_.get()}) {
  if (model.params().device().is_cpu() && model.params().traits().trained) pooling_.emplace();
}

void Passes::before_clearing_gradients() {
  // Ranks that may be steps apart must not meet here for another model's sake.
  if (policy_.why_gradients_are_hidden() == nullptr)
    serve_gradients_before("optimizer.zero_grad()", std::nullopt);
}

void Passes::gradients_cleared() {
  const EngineScope scope;
  model_.gradients().note_zero_grad();
  model_.announce_cleared_gradients();
}

void Passes::clear_gradients() {
  for (const at::Tensor& parameter : model_.table().tensors) parameter.mutable_grad().reset();
  gradients_cleared();
}

void Passes::step_on(double terms, const std::function<void()>& step) {
  const bool takes_step = [&] {
    const EngineScope scope;
    return policy_.divide_gradients(terms);
  }();
  if (takes_step) step();
  clear_gradients();
}

std::function<void(double)> Passes::stage_update(const std::function<void()>& step) {
  return [this, &step](double own) {
    const Communicator& replicas = (*model_.mesh())[kDataDims];
    step_on(model_.shards().all_reduce_numbers(replicas, kTrainStep, {own}).front(), step);
  };
}

double Passes::train_step(StepInput input, const std::function<void()>& step) {
  intercept_this_thread();
  const c10::AutoGradMode with_gradients(true);
  // The error waits until after the step, which the other ranks are waiting for and all then skip.
  std::exception_ptr out_of_memory;
  if (policy_.begin_batch(input))
    input.on_out_of_memory = [&] { out_of_memory = std::current_exception(); };
  if (!executor_.is_streaming()) clear_gradients();
  input.update = stage_update(step);
  const LossTotals own = executor_.train(input, kTrainStep);
  if (out_of_memory) clear_gradients();
  const LossTotals all = policy_.end_batch(own, [&](double terms) { step_on(terms, step); });
  if (out_of_memory) std::rethrow_exception(out_of_memory);
  return mean_of(all);
}

double Passes::eval_step(const StepInput& input) {
  intercept_this_thread();
  const at::NoGradGuard no_grad;
  const std::string call = "aliquot.eval_step()";
  return mean_of(all_reduce_losses(model_, executor_.evaluate(input, call), call));
}

void Passes::drain(const std::function<void()>& step, const std::string& call) {
  intercept_this_thread();
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode with_gradients(true);
  executor_.drain({.update = stage_update(step)}, call);
}

}  // namespace aliquot
