#include "graph/weights.h"

#include <ATen/ops/empty_strided.h>

#include "graph/deferred.h"
#include "graph/intercept.h"

namespace aliquot {
namespace {

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.view(at::kByte).equal(b.view(at::kByte));
}

}  // namespace

at::Tensor form_of(const at::Tensor& parameter, at::ScalarType type) {
  at::Tensor form = view_storage(new_storage(0, parameter.device()), type, parameter);
  if (!parameter.is_non_overlapping_and_dense()) {
    form.unsafeGetTensorImpl()->empty_tensor_restride(at::MemoryFormat::Contiguous);
  }
  return form;
}

Weights::Weights(Shards& shards, std::vector<at::Tensor> parameters)
    : shards_(shards), layout_(shards.layout()) {
  follow_store();
  for (at::Tensor& tensor : parameters) {
    const Layout::Parameter& entry = layout_.parameters()[slots_.size()];
    const at::Tensor form = form_of(tensor, static_cast<at::ScalarType>(entry.type));
    slots_.push_back({std::move(tensor), form});
  }
}

Weights::~Weights() {
  for (int parameter = 0; locked_ && parameter < count(); ++parameter) {
    if (!slots_[parameter].storage) continue;
    lock_storage(slots_[parameter].storage,
                 concat(absence(parameter),
                        " and its model has been freed; "
                        "aliquot.full_state_dict(model) makes copies that outlive it"));
  }
}

void Weights::follow_store() {
  const Store& store = shards_.store();
  offloaded_ = store.is_offloaded(Plane::kWeights);
  locked_ = offloaded_ || (store.policy().weights == Placement::kSharded && layout_.ranks() > 1);
  if (layout_.units().empty() || (!offloaded_ && store.is_whole(Plane::kWeights, 0))) {
    fetcher_ = nullptr;
  } else if (!fetcher_) {
    fetcher_ = std::make_unique<Fetcher>(shards_);
  }
}

std::string Weights::absence(int parameter) const {
  return concat("parameter '", layout_.parameters()[parameter].name, "' is ",
                offloaded_ ? "offloaded" : "sharded");
}

std::string Weights::refusal(int parameter) const {
  return concat(absence(parameter),
                ", and this code reads its memory directly, as printing, NumPy, torch.save, "
                "deepcopy of a state_dict, save_pretrained and torch.compile do, or runs on a "
                "thread that has not called the model. Run it inside "
                "`with aliquot.gathered(model):`, save aliquot.full_state_dict(model), or use ",
                offloaded_ ? "offload_optimizer= in place of offload=" : "stage=2");
}

void Weights::relocate(Locations locations, const std::string& call) {
  const std::lock_guard lock(mutex_);
  if (any_pinned()) fail("weights cannot change their tier while they are in use or gathered");
  if (fetcher_) fetcher_->clear();
  shards_.relocate(locations, call);
  follow_store();
  for (int parameter = 0; parameter < count(); ++parameter) {
    if (form(parameter).numel() == 0) continue;
    Slot& slot = slots_[parameter];
    slot.refusal = refusal(parameter);
    unlock_storage(slot.storage);
    if (!slot.draft) show_shards(parameter);
    if (locked_) lock_storage(slot.storage, slot.refusal);
  }
}

void Weights::take_over(int parameter, const std::weak_ptr<Binding>& owner) {
  Slot& slot = slots_[parameter];
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  const int64_t bytes = entry.numel() * entry.element_bytes;
  const c10::Storage& own = slot.tensor.storage();
  // Keeping the storage lets views that were taken earlier follow the weights.
  const bool keep = slot.tensor.dtype() == slot.form.dtype() && own.resizable() &&
                    slot.tensor.is_non_overlapping_and_dense() &&
                    static_cast<int64_t>(own.nbytes()) == bytes && bytes > 0;
  if (keep) {
    forget_deferred(own);
    unlock_storage(own);
  }
  slot.storage = keep ? own : new_storage(bytes, slot.tensor.device());
  if (!keep) slot.tensor.set_data(view_storage(slot.storage, slot.form.scalar_type(), slot.form));
  slot.refusal = refusal(parameter);
  owner_ = owner;
  if (bytes == 0) return;
  tag_storage(slot.storage, {owner, parameter});
  show_shards(parameter);
}

void Weights::give_back(int parameter, const at::Tensor& value) {
  Slot& slot = slots_[parameter];
  if (value.numel() > 0 && value.dtype() == slot.form.dtype()) {
    detach_storage(slot.storage, value);
  } else {
    slot.tensor.set_data(unflatten(parameter, value));
  }
  slot.storage = {};
}

at::Tensor Weights::flatten(int parameter, const at::Tensor& shaped) const {
  const at::Tensor& like = form(parameter);
  at::Tensor dense = shaped;
  if (shaped.strides() != like.strides()) {
    dense = at::empty_strided(like.sizes(), like.strides(), shaped.options()).copy_(shaped);
  }
  return dense.as_strided({dense.numel()}, {1});
}

at::Tensor Weights::unflatten(int parameter, const at::Tensor& flat) const {
  return flat.as_strided(form(parameter).sizes(), form(parameter).strides());
}

at::Tensor Weights::read_shards(int parameter) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  return shards_.read(Plane::kWeights, entry.unit, entry.range);
}

void Weights::show_shards(int parameter) {
  Slot& slot = slots_[parameter];
  point_storage(slot.storage, fetcher_ ? at::Tensor() : read_shards(parameter));
  if (locked_) lock_storage(slot.storage, slot.refusal);
}

void Weights::pin(int parameter) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  slot.used = true;
  if (slot.pins == 0 && fetcher_ && !slot.draft) {
    const Unintercepted plain;
    const bool backward = in_backward();
    if (backward)
      backward_end_.arm([this, owner = owner_] {
        if (const auto alive = owner.lock()) {
          const std::lock_guard at_end(mutex_);
          fetcher_->clear();
        }
      });
    point_storage(slot.storage, fetcher_->acquire(parameter, backward));
    slot.fetched = true;
  }
  if (slot.pins++ == 0 && locked_) unlock_storage(slot.storage);
  ++pinned_;
}

void Weights::unpin(int parameter) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  --pinned_;
  if (--slot.pins > 0) return;
  if (std::exchange(slot.fetched, false)) fetcher_->release(parameter);
  if (locked_) lock_storage(slot.storage, slot.refusal);
}

Weights::Draft& Weights::draft(int parameter, Edit edit) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  if (!slot.draft) {
    Buffer shown = allocate(*shards_.store().ledger(), Kind::kBuffers, slot.form.numel(),
                            slot.form.scalar_type(), slot.form.device());
    shown.tensor.copy_(read_shards(parameter));
    point_storage(slot.storage, shown.tensor);
    draft_bytes_ += static_cast<int64_t>(shown.tensor.nbytes());
    slot.draft = std::make_unique<Draft>(Draft{std::move(shown)});
  }
  slot.draft->edit = std::max(slot.draft->edit, edit);
  return *slot.draft;
}

void Weights::widen_draft(int parameter) {
  Draft& draft = *slots_[parameter].draft;
  Store& store = shards_.store();
  const int unit = layout_.parameters()[parameter].unit;
  if (draft.rest.tensor.defined() || !store.has(Plane::kWeightsRest, unit)) return;
  const Values shared = shards_.read_weights(parameter);
  draft.rest = allocate(*store.ledger(), Kind::kBuffers, shared.rest.numel(),
                        shared.rest.scalar_type(), store.device());
  carry_rest({shared.narrow, draft.rest.tensor.copy_(shared.rest)}, draft.shown.tensor);
}

void Weights::hold_draft(int parameter) {
  if (!std::exchange(slots_[parameter].held, true)) pin(parameter);
}

void Weights::drop_draft(int parameter) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  if (!slot.draft) return;
  if (std::exchange(slot.held, false)) unpin(parameter);
  if (is_open()) {
    slot.draft->shown.tensor.copy_(read_shards(parameter));
    slot.draft->rest = {};
    slot.draft->edit = Edit::kNone;
    return;
  }
  draft_bytes_ -= static_cast<int64_t>(slot.draft->shown.tensor.nbytes());
  slot.draft = nullptr;
  show_shards(parameter);
}

void Weights::open() {
  if (open_ == 0) {
    for (int parameter = 0; parameter < count(); ++parameter) {
      if (form(parameter).numel() > 0) draft(parameter, Edit::kNone);
    }
    for (int parameter = 0; parameter < count(); ++parameter) {
      const bool was_used = used(parameter);
      if (form(parameter).numel() > 0) pin(parameter);
      slots_[parameter].used = was_used;
    }
  }
  ++open_;
}

void Weights::close() {
  if (open_ == 1) {
    for (int parameter = 0; parameter < count(); ++parameter) {
      if (form(parameter).numel() > 0) unpin(parameter);
    }
  }
  --open_;
}

void Weights::adopt_replacement(int parameter) {
  Slot& slot = slots_[parameter];
  const std::string& name = layout_.parameters()[parameter].name;
  if (slot.tensor.sizes() != slot.form.sizes() || slot.tensor.dtype() != slot.form.dtype() ||
      slot.tensor.device() != slot.form.device()) {
    fail("parameter '", name, "' was ", slot.form.scalar_type(), slot.form.sizes(), " on ",
         slot.form.device(), " and is now ", slot.tensor.scalar_type(), slot.tensor.sizes(), " on ",
         slot.tensor.device(),
         "; cast, move or resize the model before aliquot.prepare, and name layers that must be "
         "fp32 in keep_fp32=");
  }
  if (find_tag(slot.tensor)) {
    fail("parameter '", name,
         "' now shows the memory of another parameter, or its own in another order; tie or "
         "transpose "
         "weights before aliquot.prepare, or assign a clone");
  }
  const at::Tensor value = flatten(parameter, slot.tensor.detach());
  Draft& adopted = draft(parameter, Edit::kAny);
  // Whoever kept the old `parameter.data`, perhaps to put it back, must keep its old value.
  detach_storage(slot.storage, adopted.shown.tensor);
  slot.storage = new_storage(static_cast<int64_t>(value.nbytes()), value.device());
  tag_storage(slot.storage, {owner_, parameter});
  point_storage(slot.storage, adopted.shown.tensor.copy_(value));
  adopted.rest = {};
  slot.tensor.set_data(view_storage(slot.storage, slot.form.scalar_type(), slot.form));
  if (locked_ && slot.pins == 0) lock_storage(slot.storage, slot.refusal);
}

void Weights::notice_raw_edits() {
  for (int parameter = 0; parameter < count(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (slot.form.numel() == 0) continue;
    // The parameter and this slot are the only users of the storage once NumPy has let go.
    if (slot.storage.use_count() <= 2) free_exported(slot.storage);
    const auto tag = find_tag(slot.tensor);
    if (!tag || !lies_in(slot.tensor, slot.storage) || slot.tensor.sizes() != slot.form.sizes() ||
        slot.tensor.strides() != slot.form.strides() || slot.tensor.dtype() != slot.form.dtype()) {
      adopt_replacement(parameter);
    } else if (slot.draft && slot.draft->edit == Edit::kNone) {
      if (!same_bits(slot.draft->shown.tensor, read_shards(parameter))) {
        slot.draft->edit = Edit::kAny;
      } else if (!is_open()) {
        drop_draft(parameter);
      }
    }
  }
}

void Weights::forget_uses() {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) slot.used = false;
}

void Weights::refresh(const std::vector<int>& parameters) {
  const std::lock_guard lock(mutex_);
  if (fetcher_) fetcher_->clear();
  for (const int parameter : parameters) {
    drop_draft(parameter);
    slots_[parameter].used = false;
  }
}

}  // namespace aliquot
