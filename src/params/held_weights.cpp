#include "params/held_weights.h"

#include <bit>

#include "internals/backward.h"
#include "internals/own_operators.h"
#include "params/edits.h"

namespace aliquot {
namespace {

/// Null unless `tag` is a local weight's.
std::shared_ptr<ShardedParams> owner_of_weight(const std::optional<Tag>& tag) {
  return tag && !tag->gradient && !tag->non_local ? tag->owner.lock() : nullptr;
}

uint64_t checksum_of_storage(const at::Tensor& tensor) {
  const Unintercepted plain;
  return hash_of(whole_storage(tensor.storage()));
}

/// This thread's regions, the innermost last. A backward pass that throws leaves expired ones.
std::vector<std::weak_ptr<HeldWeights>>& open_regions() {
  thread_local std::vector<std::weak_ptr<HeldWeights>> regions;
  while (!regions.empty() && regions.back().expired()) regions.pop_back();
  return regions;
}

}  // namespace

std::shared_ptr<HeldWeights> HeldWeights::begin() {
  auto region = std::make_shared<HeldWeights>();
  open_regions().push_back(region);
  return region;
}

void HeldWeights::hold(const at::Tensor& tensor, Use use) {
  const std::optional<Tag> tag = find_tag(tensor);
  const std::shared_ptr<ShardedParams> params = owner_of_weight(tag);
  if (!tag || !params) return;
  const int parameter = tag->parameter;
  Weights& weights = params->weights();
  Residency& residency = weights.residency();
  if (use == Use::kWrite) {
    announce_unseen_write(tensor);
    const OwnOperators own_operators;
    weights.edits().start(parameter, Edit::kAny).low_bits = {};
  } else if (!residency.is_guarded() || residency.is_withheld(parameter) ||
             (use == Use::kUnknown && residency.is_tiled(parameter))) {
    return;
  }
  const bool of_experts = params->shards().layout().unit_of(parameter).of_experts;
  const auto is_same = [&](const Held& held) {
    return held.params == params && held.parameter == parameter &&
           (!of_experts || held.tensor.is_same(tensor));
  };
  if (std::ranges::any_of(held_, is_same)) return;
  if (!lock_) lock_.emplace();
  residency.unshard(parameter, true, tensor);
  Held& held = held_.emplace_back(Held{params, parameter, tensor});
  // A kernel that writes a weight does so at every call. A checksum takes a pass over the weight,
  // and waits for the device, so it is taken ever more seldom.
  constexpr uint64_t kAlwaysChecked = 4;
  const uint64_t uses = use == Use::kUnknown ? residency.count_raw_use(parameter) : 0;
  if (uses > 0 && (uses <= kAlwaysChecked || std::has_single_bit(uses)))
    held.checksum = checksum_of_storage(tensor);
}

at::Tensor HeldWeights::for_pointer(const at::Tensor& tensor) {
  hold(tensor, Use::kUnknown);
  if (!is_locked_weight(tensor)) return tensor;
  if (!tensor.is_non_overlapping_and_dense()) {
    hold(tensor, Use::kRead);
    return tensor;
  }
  // Unlike a gathered unit, a copy counts in the budget.
  announce_unseen_read(copies_.emplace_back(tensor.detach().clone()));
  return copies_.back();
}

void HeldWeights::release(const std::string& name) {
  std::erase_if(open_regions(), [&](const auto& region) { return region.lock().get() == this; });
  std::string written;
  for (const Held& held : held_) {
    Weights& weights = held.params->weights();
    // A write buffer takes any write, an operator's or not.
    if (held.checksum && weights.edits().find(held.parameter) == nullptr &&
        *held.checksum != checksum_of_storage(held.tensor)) {
      written = weights.name(held.parameter);
    }
  }
  reshard();
  if (written.empty()) return;
  fail(name, " wrote to parameter '", written,
       "' through a pointer, while that is sharded or offloaded; have it write to a clone and "
       "copy_ that back, or run it inside `with aliquot.gathered(model):`");
}

void HeldWeights::reshard() {
  for (const Held& held : std::exchange(held_, {}))
    held.params->weights().residency().reshard(held.parameter);
  copies_.clear();
  lock_.reset();
}

void hold_in_backward(const NodePtr& node, std::vector<at::Tensor> weights) {
  // The backward pass owns what is held, and so lets go of it even if the node throws.
  const auto current = std::make_shared<std::weak_ptr<HeldWeights>>();
  node->add_pre_hook(pre_hook([current, weights = std::move(weights)](const TensorList& gradients) {
    const auto held = HeldWeights::begin();
    BackwardEnd().arm([held] {});
    *current = held;
    for (const at::Tensor& weight : weights) held->hold(weight, HeldWeights::Use::kUnknown);
    return gradients;
  }));
  node->add_post_hook(post_hook([current, name = node->name()] {
    if (const auto held = current->lock()) held->release(name);
  }));
}

bool is_locked_weight(const at::Tensor& tensor) {
  const std::optional<Tag> tag = find_tag(tensor);
  const std::shared_ptr<ShardedParams> params = owner_of_weight(tag);
  if (!tag || !params || !params->weights().residency().is_guarded()) return false;
  return !params->weights().residency().is_in_use(tag->parameter);
}

at::Tensor expose_weight(const at::Tensor& tensor, EditBuffer::Exposure exposure) {
  const std::optional<Tag> tag = find_tag(tensor);
  const std::shared_ptr<ShardedParams> params = owner_of_weight(tag);
  if (!tag || !params || !params->weights().residency().is_guarded()) return tensor;
  Weights& weights = params->weights();
  if (exposure == EditBuffer::Exposure::kPointer) {
    if (const auto& regions = open_regions(); !regions.empty())
      return regions.back().lock()->for_pointer(tensor);
    // The code of a custom operator has it from that call.
    if (!is_locked_weight(tensor) && weights.edits().find(tag->parameter) == nullptr &&
        (in_backward() || is_reading_weights())) {
      return tensor;
    }
  }
  // A parameter server's update would look like an edit of the copy.
  if (params->shards().store().policy().served) return tensor;
  const OwnOperators own_operators;
  const WeightReadLock lock;
  weights.edits().expose(tag->parameter, exposure);
  return tensor;
}

}  // namespace aliquot
