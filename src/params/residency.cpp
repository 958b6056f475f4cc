#include "params/residency.h"

#include <algorithm>
#include <mutex>

#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {

Residency::Residency(const WeightTensors& tensors) : tensors_(tensors), slots_(tensors.count()) {
  follow_store();
}

Residency::~Residency() {
  const char* freed =
      " and its model has been freed; aliquot.full_state_dict(model) makes copies that outlive it";
  for (int parameter = 0; guarded_ && parameter < tensors_.count(); ++parameter) {
    if (storage(parameter)) lock_storage(storage(parameter), absence(parameter) + freed);
  }
}

void Residency::follow_store() {
  const ShardStore& store = tensors_.shards().store();
  const Layout& layout = store.layout();
  offloaded_ = store.is_offloaded(StateKind::kWeights);
  const Policy& policy = store.policy();
  const bool travel = policy.weights == Placement::kSharded || policy.overlap_param_gather;
  const bool has_experts = std::ranges::any_of(layout.units(), &Layout::Unit::of_experts);
  guarded_ = offloaded_ || ((travel || has_experts) && layout.ranks() > 1);
  const auto needs_fetcher = [&](int parameter) {
    return is_fetched(parameter) && !layout.unit_of(parameter).of_experts;
  };
  if (std::ranges::none_of(first_ranks(tensors_.count()), needs_fetcher)) {
    fetcher_ = nullptr;
  } else if (!fetcher_) {
    fetcher_ = std::make_unique<Fetcher>(tensors_.shards(), store.policy().served);
  }
  if (fetcher_) fetcher_->prefetch_up_to(tiled_over_);
}

bool Residency::is_fetched(int parameter) const {
  const ShardStore& store = tensors_.shards().store();
  return offloaded_ ||
         !store.is_whole(StateKind::kWeights, store.layout().parameters()[parameter].unit);
}

void Residency::tile_units_over(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  tiled_over_ = bytes;
  // Its pool keeps the blocks of the units that were gathered before.
  if (!any_in_use()) fetcher_ = nullptr;
  follow_store();
  leave_gathered_units();
}

bool Residency::keep_gathered(bool keep) {
  const std::lock_guard lock(mutex_);
  if (!fetcher_ || keep == (set_aside_ != nullptr)) return false;
  const bool in_use = std::ranges::count(slots_, State::kUnsharded, &Slot::state) > 0;
  stops_keeping_ = in_use && !keep;
  if (in_use) return false;
  fetcher_->clear();
  if (keep) {
    set_aside_ = std::exchange(fetcher_, std::make_unique<Fetcher>(tensors_.shards(), true));
    fetcher_->prefetch_up_to(tiled_over_);
  } else {
    fetcher_ = std::move(set_aside_);
    leave_gathered_units();
  }
  return true;
}

void Residency::leave_gathered_units() {
  for (int parameter = 0; fetcher_ && parameter < tensors_.count(); ++parameter) {
    if (!tensors_.is_empty(parameter) && slots_[parameter].state == State::kSharded)
      redirect(parameter, {});
  }
}

bool Residency::has_tiled_gradient(int parameter) const {
  const Layout::Unit& unit = tensors_.shards().layout().unit_of(parameter);
  return unit.bytes() > tiled_over_ && unit.parameters.size() == 1;
}

bool Residency::is_tiled(int parameter) const {
  return has_tiled_gradient(parameter) && is_sharded(parameter);
}

at::Tensor Residency::read_tile(int parameter, Range elements) {
  require_available(parameter);
  slots_[parameter].used = true;
  const Layout::Parameter& entry = tensors_.shards().layout().parameters()[parameter];
  return tensors_.shards().read(StateKind::kWeights, entry.unit,
                                elements.shifted(entry.range.begin));
}

std::string Residency::absence(int parameter) const {
  return concat("parameter '", tensors_.name(parameter), "' is ",
                offloaded_   ? "offloaded"
                : overlaps() ? "all-gathered in the background"
                             : "sharded");
}

std::string Residency::refusal(int parameter) const {
  return concat(absence(parameter),
                ", and this code reads its memory directly, as a C++ extension does, or runs on a "
                "thread that has not called the model. Call the model on that thread, pass the "
                "weight to a Python torch.autograd.Function "
                "or a custom operator that calls the code, run it inside "
                "`with aliquot.gathered(model):`, or ",
                offloaded_   ? "use offload_optimizer= in place of offload="
                : overlaps() ? "leave out overlap_param_gather"
                             : "use stage=2");
}

std::string Residency::withheld_refusal(int parameter) const {
  return concat(
      "parameter '", tensors_.name(parameter),
      "' was used after its gradient was made and before optimizer.step(), where "
      "update_in_backward may have changed it already; use it after the step. A loop that "
      "accumulates gradients, or a model whose backward needs it through detach() or .data, cannot "
      "have that option");
}

void Residency::attach(int parameter, c10::Storage storage,
                       const std::weak_ptr<ShardedParams>& owner, const at::Tensor& buffer) {
  const std::lock_guard lock(mutex_);
  owner_ = owner;
  Slot& slot = slots_[parameter];
  slot.storage = std::move(storage);
  if (tensors_.is_empty(parameter)) return;
  describe_storage(slot.storage, Tag{owner, parameter});
  redirect(parameter, buffer);
  if (guarded_) lock_storage(slot.storage, refusal(parameter));
  if (slot.users > 0) unlock_storage(slot.storage);
}

void Residency::redirect(int parameter, const at::Tensor& buffer) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  slot.state = buffer.defined()        ? State::kBuffered
               : is_fetched(parameter) ? State::kSharded
                                       : State::kResident;
  slot.unit = nullptr;
  point_storage(slot.storage,
                slot.state == State::kResident ? tensors_.read_shards(parameter) : buffer);
  if (slot.state == State::kSharded) relock_storage(slot.storage);
}

void Residency::unshard(int parameter, bool counts_as_use, const at::Tensor& view) {
  Slot& slot = slots_[parameter];
  std::unique_lock lock(mutex_, std::defer_lock);
  if (guarded_) lock.lock();
  // Counted first, so that `withhold` either sees this user or is seen by it.
  const bool first = slot.users++ == 0;
  try {
    require_available(parameter);
    if (counts_as_use) slot.used.store(true, std::memory_order_relaxed);
    if (guarded_ && tensors_.shards().layout().unit_of(parameter).of_experts) {
      gather_experts(parameter, view);
    } else if (guarded_ && first && slot.state == State::kSharded) {
      gather(parameter);
    }
    if (guarded_ && slot.state == State::kResident)
      tensors_.shards().await_weights(tensors_.shards().layout().parameters()[parameter].unit);
  } catch (...) {
    --slot.users;
    throw;
  }
  if (guarded_ && first) unlock_storage(slot.storage);
}

void Residency::gather(int parameter) {
  const Unintercepted plain;
  const bool backward = in_backward();
  if (backward && !backward_end_.armed()) {
    backward_end_.arm([this, owner = owner_] {
      if (const auto alive = owner.lock()) {
        const std::lock_guard lock(mutex_);
        fetcher_->end_backward();
      }
    });
  }
  Slot& slot = slots_[parameter];
  const at::Tensor& unit = fetcher_->acquire(parameter, backward);
  slot.state = State::kUnsharded;
  // The storage keeps the memory alive that it points to, so an equal address is the same memory.
  if (std::exchange(slot.unit, unit.const_data_ptr()) == unit.const_data_ptr()) return;
  point_storage(slot.storage, part(unit, tensors_.shards().layout().parameters()[parameter].range));
}

// A layer uses few of its experts, and other ones each time, so they are neither kept nor
// prefetched.
void Residency::gather_experts(int parameter, const at::Tensor& view) {
  Slot& slot = slots_[parameter];
  if (slot.state != State::kSharded && slot.state != State::kUnsharded) return;
  const Layout::Parameter& entry = tensors_.shards().layout().parameters()[parameter];
  const bool is_part =
      view.defined() && view.numel() > 0 && view.element_size() == entry.element_bytes;
  Range wanted = is_part ? extent_of(view) : Range{0, entry.numel()};
  if (slot.state == State::kUnsharded) {
    wanted = {std::min(wanted.begin, slot.elements.begin), std::max(wanted.end, slot.elements.end)};
    if (wanted == slot.elements) return;
  }
  const Unintercepted plain;
  slot.memory.push_back(
      tensors_.shards().read(StateKind::kWeights, entry.unit, wanted.shifted(entry.range.begin)));
  point_storage(slot.storage, slot.memory.back(), wanted.begin);
  slot.elements = wanted;
  slot.state = State::kUnsharded;
}

void Residency::reshard(int parameter) {
  Slot& slot = slots_[parameter];
  std::unique_lock lock(mutex_, std::defer_lock);
  if (guarded_) lock.lock();
  if (--slot.users > 0 || !guarded_) return;
  if (fetcher_) fetcher_->release(parameter);
  if (slot.state == State::kUnsharded && !slot.memory.empty()) point_storage(slot.storage, {});
  slot.memory.clear();
  if (slot.state == State::kUnsharded) slot.state = State::kSharded;
  relock_storage(slot.storage);
  if (stops_keeping_) keep_gathered(false);
}

bool Residency::any_in_use() const {
  return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.users > 0; });
}

void Residency::withhold(int parameter, bool withheld) {
  Slot& slot = slots_[parameter];
  slot.withheld = withheld;
  if (guarded_ || tensors_.is_empty(parameter)) return;
  if (!withheld) return unlock_storage(slot.storage);
  if (slot.users == 0) lock_storage(slot.storage, withheld_refusal(parameter));
}

void Residency::invalidate() {
  const std::lock_guard lock(mutex_);
  tensors_.shards().weights_changed();
  if (fetcher_) fetcher_->clear();
}

void Residency::relocate(Locations locations) {
  const std::lock_guard lock(mutex_);
  if (any_in_use()) fail("weights cannot change their tier while they are in use or gathered");
  if (fetcher_) fetcher_->clear();
  tensors_.shards().relocate(locations, "prepare()");
  follow_store();
  for (int parameter = 0; parameter < tensors_.count(); ++parameter) {
    if (tensors_.is_empty(parameter)) continue;
    unlock_storage(storage(parameter));
    if (slots_[parameter].state != State::kBuffered) redirect(parameter, {});
    if (guarded_) lock_storage(storage(parameter), refusal(parameter));
  }
}

}  // namespace aliquot
