#include "params/binding.h"

#include "init/deferred.h"
#include "params/edits.h"
#include "params/parameter_layer.h"
#include "params/scaled_backward.h"
#include "precision/casts.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Binding>> bindings;
};

Registry& registry() {
  static auto* const kRegistry = new Registry();
  return *kRegistry;
}

/// Collective over the job. The local shard of rank 0's value, flat; undefined if this rank holds
/// none.
at::Tensor first_value(Shards& shards, const Weights& weights, int parameter,
                       Tape::Fidelity fidelity) {
  const at::Tensor& tensor = weights.shown(parameter);
  const Mesh& mesh = shards.mesh();
  // Every rank replays a deferred initialisation, so that their generators advance alike.
  at::Tensor value = value_of(tensor, fidelity);
  if (mesh.is_flat()) {
    value = weights.flatten(parameter, value);
    // The original may be a mapped file, or shared with a model that is not being prepared.
    if (mesh.world().rank() != 0 && !is_deferred(tensor)) value = value.new_empty(value.sizes());
    shards.broadcast(value, 0);
    return value;
  }
  if (mesh.world().rank() != 0) value = value.new_empty({0});
  value = mesh.everyone().all_gather(value, "prepare()").front();
  return shards.portion(parameter).held ? weights.own_part(parameter, value) : at::Tensor();
}

}  // namespace

Binding::Binding(std::shared_ptr<Shards> shards, const std::vector<at::Tensor>& parameters,
                 Traits traits)
    : shards_(std::move(shards)),
      traits_(traits),
      weights_(*shards_, parameters, traits.trained),
      gradients_(*shards_, weights_, traits.trained) {
  layers_.emplace_back(process_layer<ParameterLayer>());
  if (traits.mixed) layers_.emplace_back(process_layer<CastLayer>());
  if (traits.fp16) layers_.emplace_back(process_layer<AutocastFp32Layer>());
  if (traits.loss_scaled) layers_.emplace_back(process_layer<LossLayer>());
}

Binding::~Binding() {
  shards_->channel().sequencer().retire_service(shards_->channel().model);
}

std::shared_ptr<Binding> Binding::create(const std::shared_ptr<Shards>& shards,
                                         const std::vector<at::Tensor>& parameters, Traits traits,
                                         const std::vector<bool>& loaded) {
  auto binding = std::make_shared<Binding>(shards, parameters, traits);
  Weights& weights = binding->weights_;
  // A new head on a model from a file must not wait for the whole model's random numbers.
  const auto fidelity = loaded.empty() ? Tape::Fidelity::kExact : Tape::Fidelity::kQuick;

  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    const at::Tensor& tensor = weights.shown(parameter);
    if (loaded.empty() || !loaded[parameter]) {
      const at::Tensor value = first_value(*shards, weights, parameter, fidelity);
      if (value.defined()) shards->store().write_weights(parameter, value);
    }
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    weights.take_over(parameter, binding);
    trim_heap_after(bytes);
  }
  finish_deferred(fidelity);
  weights.refuse_lost_writes();
  trim_heap();
  binding->gradients_.attach(binding);

  const std::lock_guard lock(registry().mutex);
  std::erase_if(registry().bindings, [](const auto& weak) { return weak.expired(); });
  registry().bindings.push_back(binding);
  return binding;
}

std::vector<std::shared_ptr<Binding>> Binding::all() {
  std::vector<std::shared_ptr<Binding>> bindings;
  const std::lock_guard lock(registry().mutex);
  for (const auto& weak : registry().bindings) {
    if (auto binding = weak.lock()) bindings.push_back(std::move(binding));
  }
  return bindings;
}

void Binding::limit_drafts(int parameter) {
  // Small write buffers wait for the next step, so that an occasional write costs no sync point.
  const int64_t limit = std::max(gather_budget(shards_->layout()), kMiB);
  if (!merge_early_ || weights_.edits().bytes() <= limit || weights_.residency().any_in_use() ||
      weights_.edits().find(parameter) != nullptr) {
    return;
  }
  // If the ranks are not writing in lockstep, trying again would only make this one wait.
  merge_early_ = offer_to_merge_edits(*shards_, weights_);
}

}  // namespace aliquot
