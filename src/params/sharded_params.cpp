#include "params/sharded_params.h"

#include "base/process_wide.h"
#include "graph/digest.h"
#include "init/deferred.h"
#include "params/edits.h"
#include "params/parameter_layer.h"
#include "params/scaled_backward.h"
#include "precision/casts.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

struct LiveParams : ProcessState {
  std::vector<std::weak_ptr<ShardedParams>> all;
};

/// Collective over the job. The local shard of rank 0's value, flat; undefined if there is none.
at::Tensor first_value(Shards& shards, const Weights& weights, int parameter,
                       Tape::Fidelity fidelity) {
  const at::Tensor& tensor = weights.user_tensor(parameter);
  const Mesh& mesh = shards.mesh();
  // Every rank replays a deferred initialisation, so that their generators advance alike.
  at::Tensor value = value_of(tensor, fidelity);
  // Ranks that used one seed, or read one file, need send nothing.
  const bool alike =
      mesh.world().size() == 1 ||
      mesh.world().all_gather_distinct("prepare()", digest_of_all({value})).size() == 1;
  if (mesh.is_flat()) {
    value = weights.flatten(parameter, value);
    if (alike) return value;
    // The original may be a mapped file, or shared with a model that is not being prepared.
    if (mesh.world().rank() != 0 && !is_deferred(tensor)) value = value.new_empty(value.sizes());
    shards.broadcast(value, 0);
    return value;
  }
  if (!alike) value = mesh.job().broadcast(value, 0, "prepare()");
  return shards.local_shard(parameter).held ? weights.local_elements(parameter, value)
                                            : at::Tensor();
}

}  // namespace

ShardedParams::ShardedParams(std::shared_ptr<Shards> shards,
                             const std::vector<at::Tensor>& parameters, Traits traits)
    : shards_(std::move(shards)),
      traits_(traits),
      weights_(*shards_, parameters, traits.trained),
      gradients_(*shards_, weights_, traits.trained) {
  layers_.emplace_back(process_layer<ParameterLayer>());
  if (traits.mixed) layers_.emplace_back(process_layer<CastLayer>());
  if (traits.fp16) layers_.emplace_back(process_layer<AutocastFp32Layer>());
  if (traits.loss_scaled) layers_.emplace_back(process_layer<LossLayer>());
}

ShardedParams::~ShardedParams() {
  shards_->communicator().sequencer().retire_service(shards_->communicator().model);
}

std::shared_ptr<ShardedParams> ShardedParams::create(const std::shared_ptr<Shards>& shards,
                                                     const std::vector<at::Tensor>& parameters,
                                                     Traits traits, const Start& start) {
  auto params = std::make_shared<ShardedParams>(shards, parameters, traits);
  Weights& weights = params->weights_;
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    const at::Tensor& tensor = weights.user_tensor(parameter);
    if (!start.written[parameter]) {
      at::Tensor value = first_value(*shards, weights, parameter, start.fidelity);
      if (value.defined() && start.as_trained.contains(parameter)) value = round_as_trained(value);
      if (value.defined()) shards->store().write_weights(parameter, value);
    }
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    weights.take_over(parameter, params);
    trim_heap_after(bytes);
  }
  finish_deferred(start.fidelity);
  weights.refuse_lost_writes();
  trim_heap();
  params->gradients_.attach(params);

  auto& live = process_wide<LiveParams>();
  const std::lock_guard lock(live.mutex);
  std::erase_if(live.all, [](const auto& weak) { return weak.expired(); });
  live.all.push_back(params);
  return params;
}

std::vector<std::shared_ptr<ShardedParams>> ShardedParams::all() {
  std::vector<std::shared_ptr<ShardedParams>> all_params;
  auto& live = process_wide<LiveParams>();
  const std::lock_guard lock(live.mutex);
  for (const auto& weak : live.all) {
    if (auto params = weak.lock()) all_params.push_back(std::move(params));
  }
  return all_params;
}

void ShardedParams::limit_write_buffers(int parameter) {
  // Small write buffers wait for the next step, so that an occasional write costs no sync point.
  const int64_t limit = std::max(gather_budget(shards_->layout()), kMiB);
  if (!merge_early_ || weights_.edits().bytes() <= limit || weights_.residency().any_in_use() ||
      weights_.edits().find(parameter) != nullptr) {
    return;
  }
  // If the ranks are not writing in lockstep, trying again would only make this one wait.
  merge_early_ = try_merge_edits(*shards_, weights_);
}

}  // namespace aliquot
