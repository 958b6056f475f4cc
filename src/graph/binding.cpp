#include "graph/binding.h"

#include "graph/deferred.h"
#include "graph/edits.h"
#include "plan/memory.h"

namespace aliquot {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Binding>> bindings;
  std::atomic<int> alive = 0;
  std::atomic<int> mixed = 0;
};

Registry& registry() {
  static auto* const kRegistry = new Registry();
  return *kRegistry;
}

}  // namespace

Binding::Binding(std::shared_ptr<Shards> shards, std::vector<at::Tensor> parameters, Traits traits)
    : shards_(std::move(shards)),
      traits_(traits),
      weights_(*shards_, std::move(parameters)),
      gradients_(*shards_, weights_, traits.trained) {
  ++registry().alive;
  registry().mixed += traits_.mixed ? 1 : 0;
}

Binding::~Binding() {
  --registry().alive;
  registry().mixed -= traits_.mixed ? 1 : 0;
  shards_->channel().sequencer().retire_service(shards_->channel().model);
}

std::shared_ptr<Binding> Binding::create(const std::shared_ptr<Shards>& shards,
                                         std::vector<at::Tensor> parameters, Traits traits,
                                         const std::vector<bool>& loaded) {
  Store& store = shards->store();
  auto binding = std::make_shared<Binding>(shards, std::move(parameters), traits);
  Weights& weights = binding->weights_;
  // A new head on a model from a file must not wait for the whole model's random numbers.
  const auto fidelity = loaded.empty() ? Tape::Fidelity::kExact : Tape::Fidelity::kQuick;

  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    const at::Tensor& tensor = weights.tensor(parameter);
    if (loaded.empty() || !loaded[parameter]) {
      // Every rank replays a deferred one, so that their generators move alike.
      at::Tensor value = weights.flatten(parameter, value_of(tensor, fidelity));
      // The original may be a mapped file, or shared with a model that is not being prepared.
      if (store.rank() != 0 && !is_deferred(tensor)) value = value.new_empty(value.sizes());
      shards->broadcast(value, 0);
      store.write_weights(parameter, value);
    }
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    weights.take_over(parameter, binding);
    trim_heap_after(bytes);
  }
  finish_deferred(fidelity);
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
