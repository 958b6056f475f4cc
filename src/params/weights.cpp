#include "params/weights.h"

#include <functional>

#include "init/deferred.h"
#include "params/weight_locks.h"

namespace aliquot {
namespace {

/// Keeping a parameter's storage lets views that were taken earlier follow it.
c10::Storage storage_for(const at::Tensor& tensor, const at::Tensor& meta) {
  const c10::Storage& own = tensor.storage();
  if (tensor.dtype() != meta.dtype() || !own.resizable() || is_exported(own) || meta.numel() == 0 ||
      !tensor.is_non_overlapping_and_dense() || own.nbytes() != meta.nbytes()) {
    return new_storage(static_cast<int64_t>(meta.nbytes()), meta.device());
  }
  forget_deferred(own);
  unlock_storage(own);
  return own;
}

void move_onto(const at::Tensor& tensor, const c10::Storage& storage, const at::Tensor& meta) {
  if (!lies_in(tensor, storage)) tensor.set_data(view_storage(storage, meta.scalar_type(), meta));
}

}  // namespace

Weights::Weights(Shards& shards, const std::vector<at::Tensor>& parameters, bool trained)
    : WeightTensors(shards, parameters),
      residency_(*this),
      numpy_(*this, residency_, std::bind_front(&Weights::name_unless_replaced, this)),
      edits_(*this, residency_, numpy_),
      aliases_(std::bind_front(&Weights::name_unless_replaced, this)),
      master_backup_(shards.store(), trained),
      placeholders_(count()) {}

std::string Weights::refusal(int parameter) const {
  if (!is_non_local(parameter)) return residency_.refusal(parameter);
  const Mesh& mesh = shards().mesh();
  if (!shards().local_shard(parameter).held) {
    return concat("parameter '", name(parameter), "' is at another pipeline stage, so rank ",
                  mesh.world().rank(),
                  " has none of it. Run the model through aliquot.train_step or aliquot.eval_step, "
                  "and save aliquot.full_state_dict(model). For anything else, have all ranks "
                  "enter `with aliquot.gathered(model):`");
  }
  return concat(
      "parameter '", name(parameter), "' is split among tensor=", mesh.grid().tensor,
      " ranks, and this code needs all of it or reads its memory directly. Have all "
      "ranks enter `with aliquot.gathered(model):`, or use aliquot.full_state_dict(model)");
}

void Weights::take_over(int parameter, const std::weak_ptr<ShardedParams>& owner) {
  owner_ = owner;
  const at::Tensor& user = user_tensor(parameter);
  const at::Tensor old = is_deferred(user) || find_tag(user) ? at::Tensor() : user.variable_data();
  if (is_non_local(parameter)) set_placeholder(parameter, storage_for(user, user_meta(parameter)));
  const c10::Storage storage = storage_for(tensor(parameter), local_meta(parameter));
  move_onto(tensor(parameter), storage, local_meta(parameter));
  if (old.defined() && !lies_in(user, old.storage())) aliases_.add(parameter, old);
  residency_.attach(parameter, storage, owner);
}

void Weights::set_placeholder(int parameter, const c10::Storage& storage) {
  placeholders_[parameter] = storage;
  move_onto(user_tensor(parameter), storage, user_meta(parameter));
  describe_storage(storage, Tag{owner_, parameter, false, true});
  lock_storage(storage, refusal(parameter));
}

void Weights::give_back(int parameter, const at::Tensor& value) {
  const at::Tensor& meta = user_meta(parameter);
  const at::Tensor dense = with_strides_of(meta, value);
  if (value.numel() > 0 && value.dtype() == meta.dtype() && value.device() == meta.device()) {
    detach_storage(
        is_non_local(parameter) ? placeholders_[parameter] : residency_.storage(parameter), dense);
  } else {
    user_tensor(parameter).set_data(dense);
  }
  residency_.detach(parameter);
}

void Weights::materialize(int parameter, const at::Tensor& whole) {
  const auto& copy = materialized_.emplace_back(
      std::make_shared<MaterializedWeight>(owner_, parameter, user_meta(parameter), whole));
  describe_storage(copy->storage, MaterializedInfo(copy));
  point_storage(copy->storage, copy->buffer.weights.tensor);
  move_onto(user_tensor(parameter), copy->storage, user_meta(parameter));
}

std::map<int, WholeEdit> Weights::dematerialize() {
  std::map<int, WholeEdit> changes;
  for (std::shared_ptr<MaterializedWeight>& each : std::exchange(materialized_, {})) {
    const auto copy = std::move(each);
    const int parameter = copy->parameter;
    try {
      require_geometry(parameter);
    } catch (const Error&) {
      continue;  // `notice_raw_edits` throws it, once the other weights' changes are safe.
    }
    const at::Tensor whole = user_tensor(parameter).variable_data();
    move_onto(user_tensor(parameter), placeholders_[parameter], user_meta(parameter));
    aliases_.add(parameter, whole);
    if (const auto edit = copy->edit(whole)) changes[parameter] = *edit;
    if (copy->buffer.edit != Edit::kNone || !lies_in(whole, copy->storage) ||
        is_exported(copy->storage))
      edits_.note_touched(parameter);
  }
  return changes;
}

bool Weights::is_replaced(int parameter) const {
  const bool local = !is_non_local(parameter);
  if (local ? is_empty(parameter) : edits_.is_open()) return false;
  const at::Tensor& now = user_tensor(parameter);
  const at::Tensor& was = user_meta(parameter);
  return !find_tag(now) ||
         !lies_in(now, local ? residency_.storage(parameter) : placeholders_[parameter]) ||
         now.sizes() != was.sizes() || now.strides() != was.strides() || now.dtype() != was.dtype();
}

std::optional<std::string> Weights::name_unless_replaced(int parameter) const {
  return is_replaced(parameter) ? std::nullopt : std::optional(name(parameter));
}

void Weights::require_geometries() const {
  for (int parameter = 0; parameter < count(); ++parameter) {
    if (is_replaced(parameter)) require_geometry(parameter);
  }
}

void Weights::require_shapes() const {
  for (int parameter = 0; parameter < count(); ++parameter) {
    if (is_reshaped(parameter)) require_geometry(parameter);
  }
}

void Weights::require_geometry(int parameter) const {
  const at::Tensor& now = user_tensor(parameter);
  const at::Tensor& was = user_meta(parameter);
  if (now.sizes() != was.sizes() || now.dtype() != was.dtype() || now.device() != was.device()) {
    fail("parameter '", name(parameter), "' was ", was.scalar_type(), was.sizes(), " on ",
         was.device(), " and is now ", now.scalar_type(), now.sizes(), " on ", now.device(),
         "; cast, move or resize the model before aliquot.prepare, name layers that must be fp32 "
         "in keep_fp32=, and load values of another dtype with copy_");
  }
  if (find_tag(now)) {
    fail("parameter '", name(parameter),
         "' now shows the memory of another parameter, or its own in another order; tie or "
         "transpose weights before aliquot.prepare, or assign a clone");
  }
}

void Weights::refuse_lost_writes() {
  aliases_.refuse_raw_writes();
  for (int parameter = 0; parameter < count(); ++parameter) numpy_.refuse_lost_write(parameter);
}

void Weights::adopt_replacement(int parameter) {
  require_geometry(parameter);
  aliases_.forget(parameter);
  aliases_.add(parameter, user_tensor(parameter));
  if (!is_non_local(parameter)) return edits_.adopt(parameter, owner_);
  edits_.write_whole(parameter, {user_tensor(parameter).detach()});
  // Whoever kept the old `parameter.data` has no values to put back, and must not seem to.
  const c10::Storage& old = placeholders_[parameter];
  move_memory(new_storage(0, old.device()), old);
  set_placeholder(parameter, new_storage(static_cast<int64_t>(old.nbytes()), old.device()));
}

void Weights::notice_raw_edits() {
  const WeightWriteLock alone;
  refuse_lost_writes();
  bool adopted = false;
  for (int parameter = 0; parameter < count(); ++parameter) {
    // NumPy has marked the storage if an array was made of the write buffer.
    if (edits_.find(parameter) != nullptr && !residency_.storage(parameter).resizable())
      edits_.note_touched(parameter);
    numpy_.scan(parameter);
    if (is_replaced(parameter) && !is_reshaped(parameter)) {
      adopt_replacement(parameter);
      adopted = true;
    }
    edits_.notice_raw_write(parameter);
  }
  // Takes the first checksums of the tensors that were assigned.
  if (adopted) aliases_.refuse_raw_writes();
}

void Weights::discard_edits() {
  for (int parameter = 0; parameter < count(); ++parameter) numpy_.accept_changes(parameter);
  notice_raw_edits();
  for (int parameter = 0; parameter < count(); ++parameter) edits_.drop(parameter);
  edits_.take_merged();
  edits_.take_touched();
  numpy_.take_exposed();
}

void Weights::refresh(const std::vector<int>& parameters) {
  master_backup_.forget(parameters);
  for (const int parameter : parameters) edits_.note_copied(parameter, false);
  refresh_after_edits(parameters);
}

void Weights::refresh_after_edits(const std::vector<int>& parameters) {
  const WeightWriteLock alone;
  residency_.invalidate();
  for (const int parameter : parameters) {
    changed_[parameter] = true;
    edits_.drop(parameter);
    if (edits_.find(parameter) == nullptr) numpy_.update(parameter);
    residency_.forget_use(parameter);
  }
}

}  // namespace aliquot
