#include "params/binding.h"

#include "dispatch/watcher.h"
#include "init/deferred.h"
#include "params/edits.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Binding>> bindings;
  std::atomic<int> alive = 0;
  std::atomic<int> mixed = 0;
  std::atomic<int> fp16 = 0;
  std::atomic<int> loss_scaled = 0;
};

Registry& registry() {
  static auto* const kRegistry = new Registry();
  return *kRegistry;
}

void count_binding(const Binding::Traits& traits, int change) {
  registry().alive += change;
  registry().mixed += traits.mixed ? change : 0;
  registry().fp16 += traits.fp16 ? change : 0;
  registry().loss_scaled += traits.loss_scaled ? change : 0;
}

/// Collective over the job. This rank's part of rank 0's value, flat; undefined if it holds none.
at::Tensor first_value(Shards& shards, const Weights& weights, int parameter,
                       Tape::Fidelity fidelity) {
  const at::Tensor& tensor = weights.shown(parameter);
  const Mesh& mesh = shards.mesh();
  // Every rank replays a deferred one, so that their generators move alike.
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
  count_binding(traits_, 1);
  if (traits_.loss_scaled) watch_backward_passes();
}

Binding::~Binding() {
  count_binding(traits_, -1);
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

bool Binding::any() {
  return registry().alive > 0;
}

bool Binding::any_mixed() {
  return registry().mixed > 0;
}

bool Binding::any_fp16() {
  return registry().fp16 > 0;
}

bool Binding::any_loss_scaled() {
  return registry().loss_scaled > 0;
}

void Binding::limit_drafts(int parameter) {
  // Small drafts wait for the next step, so that an occasional edit costs no meeting.
  const int64_t limit = std::max(gather_budget(shards_->layout()), kMiB);
  if (!merge_early_ || weights_.draft_bytes() <= limit || weights_.any_pinned() ||
      weights_.find_draft(parameter) != nullptr) {
    return;
  }
  // If the ranks are not editing in step, asking again would only make this one wait.
  merge_early_ = offer_to_merge_edits(*shards_, weights_);
}

}  // namespace aliquot
