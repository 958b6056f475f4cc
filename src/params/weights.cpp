#include "params/weights.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "init/deferred.h"
#include "internals/keys.h"
#include "internals/tensors.h"
#include "params/weight_locks.h"

namespace aliquot {
namespace {

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.view(at::kByte).equal(b.view(at::kByte));
}

/// `shaped`, lying in memory as `form` does.
at::Tensor laid_out_as(const at::Tensor& form, const at::Tensor& shaped) {
  if (shaped.strides() == form.strides()) return shaped;
  return at::empty_strided(form.sizes(), form.strides(), shaped.options()).copy_(shaped);
}

/// Keeping a parameter's storage lets views that were taken earlier follow it.
c10::Storage storage_for(const at::Tensor& tensor, const at::Tensor& form) {
  const c10::Storage& own = tensor.storage();
  if (tensor.dtype() != form.dtype() || !own.resizable() || form.numel() == 0 ||
      !tensor.is_non_overlapping_and_dense() || own.nbytes() != form.nbytes()) {
    return new_storage(static_cast<int64_t>(form.nbytes()), form.device());
  }
  forget_deferred(own);
  unlock_storage(own);
  return own;
}

void move_onto(const at::Tensor& tensor, const c10::Storage& storage, const at::Tensor& form) {
  if (!lies_in(tensor, storage)) tensor.set_data(view_storage(storage, form.scalar_type(), form));
}

}  // namespace

at::Tensor form_of(const at::Tensor& parameter, at::ScalarType type) {
  at::Tensor form = view_storage(new_storage(0, parameter.device()), type, parameter);
  if (!parameter.is_non_overlapping_and_dense()) {
    set_contiguous(form);
  }
  return form;
}

Weights::Weights(Shards& shards, const std::vector<at::Tensor>& parameters, bool trained)
    : shards_(shards),
      layout_(shards.layout()),
      aliases_([this](int parameter) {
        return is_replaced(parameter) ? std::nullopt
                                      : std::optional(layout_.parameters()[parameter].name);
      }),
      master_backup_(shards.store(), trained) {
  follow_store();
  slots_.reserve(parameters.size());
  for (const at::Tensor& tensor : parameters) {
    const Layout::Parameter& entry = layout_.parameters()[slots_.size()];
    const auto type = static_cast<at::ScalarType>(entry.type);
    const at::Tensor form = form_of(tensor, type);
    Slot slot{tensor, form, tensor, form};
    if (is_hollow(count())) {
      const at::Tensor local = at::empty(entry.shape, at::TensorOptions(type).device(at::kMeta));
      slot.form = view_storage(new_storage(0, tensor.device()), type, local);
      slot.tensor = view_storage(new_storage(0, tensor.device()), type, local);
      slot.tensor.set_requires_grad(tensor.requires_grad());
    }
    slots_.push_back(std::move(slot));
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
  if (!is_hollow(parameter)) return refuse_raw_read(parameter);
  const std::string& name = layout_.parameters()[parameter].name;
  const Mesh& mesh = shards_.mesh();
  if (!shards_.portion(parameter).held) {
    return concat("parameter '", name, "' is at another pipeline stage, so rank ",
                  mesh.world().rank(),
                  " has none of it. Run the model through aliquot.train_step or aliquot.eval_step, "
                  "and save aliquot.full_state_dict(model). For anything else, have all ranks "
                  "enter `with aliquot.gathered(model):`");
  }
  return concat(
      "parameter '", name, "' is split among tensor=", mesh.grid().tensor,
      " ranks, and this code needs all of it or reads its memory directly. Have all "
      "ranks enter `with aliquot.gathered(model):`, or use aliquot.full_state_dict(model)");
}

std::string Weights::refuse_raw_read(int parameter) const {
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
    slot.refusal = refuse_raw_read(parameter);
    unlock_storage(slot.storage);
    if (!slot.draft) show_shards(parameter);
    if (locked_) lock_storage(slot.storage, slot.refusal);
  }
}

void Weights::take_over(int parameter, const std::weak_ptr<Binding>& owner) {
  Slot& slot = slots_[parameter];
  owner_ = owner;
  const at::Tensor old = is_deferred(slot.shown) ? at::Tensor() : slot.shown.variable_data();
  if (is_hollow(parameter)) make_hollow(parameter, storage_for(slot.shown, slot.shown_form));
  slot.storage = storage_for(slot.tensor, slot.form);
  move_onto(slot.tensor, slot.storage, slot.form);
  if (old.defined() && !lies_in(slot.shown, old.storage())) aliases_.add(parameter, old);
  slot.refusal = refuse_raw_read(parameter);
  if (slot.form.numel() == 0) return;
  tag_storage(slot.storage, {owner, parameter});
  show_shards(parameter);
}

void Weights::make_hollow(int parameter, const c10::Storage& storage) {
  Slot& slot = slots_[parameter];
  slot.hollow = storage;
  move_onto(slot.shown, storage, slot.shown_form);
  tag_storage(storage, {owner_, parameter, false, true});
  lock_storage(storage, refusal(parameter));
}

void Weights::give_back(int parameter, const at::Tensor& value) {
  Slot& slot = slots_[parameter];
  const at::Tensor dense = laid_out_as(slot.shown_form, value);
  if (value.numel() > 0 && value.dtype() == slot.form.dtype() &&
      value.device() == slot.form.device()) {
    detach_storage(is_hollow(parameter) ? slot.hollow : slot.storage, dense);
  } else {
    slot.shown.set_data(dense);
  }
  slot.storage = {};
}

void Weights::fill_hollow(int parameter, const at::Tensor& whole) {
  slots_[parameter].shown.set_data(laid_out_as(shown_form(parameter), whole));
}

at::Tensor Weights::empty_hollow(int parameter) {
  Slot& slot = slots_[parameter];
  require_form(parameter);
  at::Tensor whole = slot.shown.variable_data();
  move_onto(slot.shown, slot.hollow, slot.shown_form);
  aliases_.add(parameter, whole);
  return whole;
}

void Weights::write_part(int parameter, const at::Tensor& whole) {
  if (form(parameter).numel() == 0) return;
  const at::Tensor own = own_part(parameter, whole);
  Draft& written = draft(parameter, Edit::kAny);
  written.shown.tensor.copy_(own);
  written.rest = {};
}

void Weights::bump_version(int parameter) {
  increment_version(tensor(parameter));
  if (is_hollow(parameter)) increment_version(shown(parameter));
}

at::Tensor Weights::own_part(int parameter, const at::Tensor& whole) const {
  return flatten(parameter, shards_.portion(parameter).take(whole));
}

at::Tensor Weights::flatten(int parameter, const at::Tensor& shaped) const {
  return laid_out_as(form(parameter), shaped).as_strided({shaped.numel()}, {1});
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

void Weights::withhold(int parameter, bool withheld) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  slot.withheld = withheld;
  if (locked_ || slot.pins > 0 || slot.form.numel() == 0) return;
  withheld ? lock_storage(slot.storage, refuse_early_use(parameter)) : unlock_storage(slot.storage);
}

std::string Weights::refuse_early_use(int parameter) const {
  return concat(
      "parameter '", layout_.parameters()[parameter].name,
      "' was used after its gradient was made and before optimizer.step(), where "
      "update_in_backward may have changed it already; use it after the step. A loop that "
      "accumulates gradients, or a model whose backward needs it through detach() or .data, cannot "
      "have that option");
}

void Weights::pin(int parameter) {
  const std::lock_guard lock(mutex_);
  if (slots_[parameter].withheld) fail(refuse_early_use(parameter));
  Slot& slot = slots_[parameter];
  slot.used = true;
  if (slot.pins == 0 && fetcher_ && !slot.draft) {
    const Unintercepted plain;
    const bool backward = in_backward();
    if (backward)
      backward_end_.arm([this, owner = owner_] {
        if (const auto alive = owner.lock()) {
          const std::lock_guard at_end(mutex_);
          fetcher_->end_backward();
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

Buffer Weights::draft_buffer(int parameter) {
  const at::Tensor& like = form(parameter);
  return allocate(*shards_.store().ledger(), Kind::kBuffers, like.numel(), like.scalar_type(),
                  like.device());
}

Weights::Draft& Weights::draft(int parameter, Edit edit) {
  const std::lock_guard lock(mutex_);
  if (slots_[parameter].withheld) fail(refuse_early_use(parameter));
  Slot& slot = slots_[parameter];
  if (!slot.draft) {
    refuse_lost_write(parameter);
    const at::Tensor current = read_shards(parameter);
    Buffer shown = slot.left.tensor().defined() ? slot.left.take() : draft_buffer(parameter);
    shown.tensor.copy_(current);
    point_storage(slot.storage, shown.tensor);
    if (!locked_ && was_exported(slot.storage, current)) slot.left = LeftMemory({current, {}});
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
  if (slot.opened) {
    slot.draft->shown.tensor.copy_(read_shards(parameter));
    slot.draft->rest = {};
    slot.draft->edit = Edit::kNone;
    note_written(parameter);
    return;
  }
  draft_bytes_ -= static_cast<int64_t>(slot.draft->shown.tensor.nbytes());
  Buffer shown = std::move(std::exchange(slot.draft, nullptr)->shown);
  show_shards(parameter);
  slot.left =
      was_exported(slot.storage, shown.tensor) ? LeftMemory(std::move(shown)) : LeftMemory();
}

void Weights::open(const std::vector<int>& parameters) {
  const WeightWriteLock alone;
  const auto is_shut = [&](int parameter) {
    return form(parameter).numel() > 0 && !slots_[parameter].opened;
  };
  for (const int parameter : parameters) {
    if (is_shut(parameter)) draft(parameter, Edit::kNone);
  }
  for (const int parameter : parameters) {
    if (!is_shut(parameter)) continue;
    const bool was_used = used(parameter);
    pin(parameter);
    slots_[parameter].used = was_used;
    slots_[parameter].opened = true;
  }
  ++open_;
}

void Weights::close() {
  for (int parameter = 0; open_ == 1 && parameter < count(); ++parameter) {
    if (slots_[parameter].opened) unpin(parameter);
    slots_[parameter].opened = false;
  }
  --open_;
}

bool Weights::is_replaced(int parameter) const {
  const Slot& slot = slots_[parameter];
  const bool hollow = is_hollow(parameter);
  if (hollow ? is_open() : slot.form.numel() == 0) return false;
  const at::Tensor& now = slot.shown;
  const at::Tensor& was = slot.shown_form;
  return !find_tag(now) || !lies_in(now, hollow ? slot.hollow : slot.storage) ||
         now.sizes() != was.sizes() || now.strides() != was.strides() || now.dtype() != was.dtype();
}

void Weights::require_forms() const {
  for (int parameter = 0; parameter < count(); ++parameter) {
    if (is_replaced(parameter)) require_form(parameter);
  }
}

void Weights::require_form(int parameter) const {
  const at::Tensor& now = shown(parameter);
  const at::Tensor& was = shown_form(parameter);
  const std::string& name = layout_.parameters()[parameter].name;
  if (now.sizes() != was.sizes() || now.dtype() != was.dtype() || now.device() != was.device()) {
    fail("parameter '", name, "' was ", was.scalar_type(), was.sizes(), " on ", was.device(),
         " and is now ", now.scalar_type(), now.sizes(), " on ", now.device(),
         "; cast, move or resize the model before aliquot.prepare, and name layers that must be "
         "fp32 in keep_fp32=");
  }
  if (find_tag(now)) {
    fail("parameter '", name,
         "' now shows the memory of another parameter, or its own in another order; tie or "
         "transpose "
         "weights before aliquot.prepare, or assign a clone");
  }
}

void Weights::refuse_lost_write(int parameter) {
  // The arrays of a parameter that was replaced are no longer of it.
  if (!slots_[parameter].left.accept_changes() || is_replaced(parameter)) return;
  fail("a write through a NumPy array has not reached parameter '",
       layout_.parameters()[parameter].name,
       "', which has moved since the array was made; make the array and write to it inside one "
       "`with aliquot.gathered(model):`");
}

void Weights::refuse_lost_writes() {
  aliases_.refuse_raw_writes();
  for (int parameter = 0; parameter < count(); ++parameter) refuse_lost_write(parameter);
}

void Weights::adopt_replacement(int parameter) {
  Slot& slot = slots_[parameter];
  require_form(parameter);
  aliases_.forget(parameter);
  aliases_.add(parameter, slot.shown);
  if (is_hollow(parameter)) {
    write_part(parameter, slot.shown.detach());
    // Whoever kept the old `parameter.data` has no values to put back, and must not seem to.
    move_memory(new_storage(0, slot.form.device()), slot.hollow);
    return make_hollow(parameter,
                       new_storage(static_cast<int64_t>(slot.hollow.nbytes()), slot.form.device()));
  }
  const at::Tensor value = flatten(parameter, slot.tensor.detach());
  // What arrays of the old value show is neither reused nor watched.
  slot.left = {};
  Draft& adopted = draft(parameter, Edit::kAny);
  slot.left = {};
  // Whoever kept the old `parameter.data`, perhaps to put it back, must keep its old value.
  const bool exported = is_exported(slot.storage);
  detach_storage(slot.storage, adopted.shown.tensor);
  if (exported) adopted.shown = draft_buffer(parameter);
  slot.storage = new_storage(static_cast<int64_t>(value.nbytes()), value.device());
  tag_storage(slot.storage, {owner_, parameter});
  point_storage(slot.storage, adopted.shown.tensor.copy_(value));
  adopted.rest = {};
  slot.tensor.set_data(view_storage(slot.storage, slot.form.scalar_type(), slot.form));
  if (locked_ && slot.pins == 0) lock_storage(slot.storage, slot.refusal);
}

void Weights::notice_raw_edits() {
  const WeightWriteLock alone;
  refuse_lost_writes();
  bool adopted = false;
  for (int parameter = 0; parameter < count(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (!locked_ && slot.form.numel() > 0 && is_exported(slot.storage)) exposed_.insert(parameter);
    if (slot.form.numel() > 0 && !has_array(parameter)) slot.left = {};
    if (is_replaced(parameter)) {
      adopt_replacement(parameter);
      adopted = true;
    } else if (slot.draft && slot.draft->edit == Edit::kNone) {
      if (!same_bits(slot.draft->shown.tensor, read_shards(parameter))) {
        slot.draft->edit = Edit::kAny;
      } else if (!slot.opened) {
        drop_draft(parameter);
      }
    }
  }
  // For the checksums of the tensors that were assigned.
  if (adopted) aliases_.refuse_raw_writes();
}

void Weights::discard_edits() {
  for (int parameter = 0; parameter < count(); ++parameter) note_written(parameter);
  notice_raw_edits();
  for (int parameter = 0; parameter < count(); ++parameter) drop_draft(parameter);
  merged_.clear();
  exposed_.clear();
}

bool Weights::has_array(int parameter) {
  const Slot& slot = slots_[parameter];
  free_exported(slot.storage, slot.tensor);
  return is_exported(slot.storage);
}

void Weights::note_copied(int parameter) {
  const std::lock_guard lock(mutex_);
  slots_[parameter].copied = true;
}

void Weights::forget_uses() {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) slot.used = false;
}

void Weights::refresh(const std::vector<int>& parameters) {
  master_backup_.forget(parameters);
  for (const int parameter : parameters) slots_[parameter].copied = false;
  refresh_after_edits(parameters);
}

void Weights::refresh_after_edits(const std::vector<int>& parameters) {
  const WeightWriteLock alone;
  const std::lock_guard lock(mutex_);
  shards_.weights_changed();
  if (fetcher_) fetcher_->clear();
  for (const int parameter : parameters) {
    Slot& slot = slots_[parameter];
    drop_draft(parameter);
    if (!slot.draft && slot.left.tensor().defined()) {
      // Or a write that the old values have had already, such as a mask, would go unnoticed.
      slot.left.tensor().copy_(read_shards(parameter));
      note_written(parameter);
    }
    slot.used = false;
  }
}

}  // namespace aliquot
