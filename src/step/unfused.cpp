#include "step/unfused.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <c10/util/ScopeExit.h>

#include "internals/generators.h"
#include "internals/keys.h"
#include "model/agreement.h"
#include "step/unfused_memory.h"

namespace aliquot {
namespace {

// So few bytes travel with the ranks' check of each other, which saves a round trip.
constexpr int64_t kMostBytesInline = 64;

/// Undoes Gradients' densifying: the rows that no rank had are -0 throughout.
at::Tensor sparse_rows(const at::Tensor& dense, int sparse_dims) {
  std::vector<int64_t> shape(dense.sizes().begin(), dense.sizes().begin() + sparse_dims);
  shape.push_back(-1);
  const at::Tensor present = (dense != 0).logical_or(~dense.signbit()).reshape(shape).any(-1);
  return at::sparse_coo_tensor(present.nonzero().t(), dense.index({present}), dense.sizes(),
                               dense.options().layout(at::kSparse), /*is_coalesced=*/true);
}

bool has_same_values(const at::Tensor& one, const at::Tensor& other) {
  return ((one == other) | (one.isnan() & other.isnan())).all().item<bool>();
}

}  // namespace

struct UnfusedOptimizer::GradientInfo {
  int parameter = 0;
  bool has_gradient = false;
  int sparse_dims = 0;
};

/// Something that the optimizer did to a parameter.
struct UnfusedOptimizer::Change {
  enum class Type : uint8_t { kWeights, kDroppedGradient, kZeroedGradient, kRewrittenGradient };

  Type type = Type::kWeights;
  int parameter = 0;
};

/// One materialized parameter. The destructor puts it back as it was, whatever the optimizer did.
class UnfusedOptimizer::Materialized {
 public:
  Materialized(const GradientInfo& agreed, at::Tensor parameter)
      : info(agreed),
        tensor(std::move(parameter)),
        data_(tensor.variable_data()),
        gradient_(std::exchange(tensor.mutable_grad(), {})) {}
  ~Materialized() {
    show_instead(tensor, data_);
    tensor.mutable_grad() = gradient_;
  }

  GradientInfo info;
  at::Tensor tensor;
  Ledger::Entry entry;
  /// The master weight that it was given, which the optimizer may keep while it puts another in.
  std::optional<WeakStorage> master;

 private:
  at::Tensor data_;
  at::Tensor gradient_;
};

UnfusedOptimizer::UnfusedOptimizer(ShardedModel& model,
                                   const std::vector<OptimizerSpec>& optimizers)
    : model_(model),
      owners_(model, std::ranges::any_of(
                         optimizers,
                         [](const OptimizerSpec& each) { return each.unfused_step != nullptr; })),
      pager_(shards_.store(), pager_capacity(model, owners_, optimizers)),
      step_bytes_(predict_unfused_steps(model, owners_, optimizers)) {
  model.listen(*this);
  announce_whole_optimizers(model, optimizers);
}

UnfusedOptimizer::~UnfusedOptimizer() = default;

void UnfusedOptimizer::take_over(const UnfusedOptimizer& earlier,
                                 const std::map<int, int>& places) {
  for (const auto& [parameter, storage] : earlier.masters_) {
    if (places.contains(parameter)) masters_.emplace(places.at(parameter), storage);
  }
}

void UnfusedOptimizer::count_state(int64_t bytes) {
  // The old entry goes first, or the ledger's peak would count both.
  state_ = {};
  state_ = shards_.store().ledger()->record(Kind::kOptimizer, bytes, true);
}

void UnfusedOptimizer::step(const OptimizerSpec& optimizer, const Communicator& ranks) {
  {
    const Stopwatch watch(shards_.times().update);
    materialize(optimizer, ranks, kStep);
    try {
      const Intercepted users_code;
      optimizer.unfused_step();
    } catch (...) {
      cancel();
      throw;
    }
  }
  write_back(Purpose::kStep);
}

at::Tensor UnfusedOptimizer::from_source(int parameter, const at::Tensor& own) {
  if (own.numel() == 0) return own;
  if (shards_.mesh().splits_model()) {
    const at::Tensor given = owners_.is_source(parameter) ? own : own.narrow(0, 0, 0);
    for (const at::Tensor& each : shards_.mesh().step_group().all_gather(given, call_)) {
      if (each.numel() > 0 && !owners_.is_source(parameter)) own.copy_(each);
    }
  } else if (const int owner = shards_.layout().unit_of(parameter).owner; owner >= 0) {
    shards_.broadcast(own, owner);
  }
  return own;
}

at::Tensor UnfusedOptimizer::broadcast(int parameter, const at::Tensor& bytes,
                                       const Communicator& step_ranks, const std::string& call) {
  const Communicator& ranks = ranks_ ? *ranks_ : step_ranks;
  const int64_t size = bytes.numel();
  const std::vector<std::string> fingerprint{
      concat("the optimizer needs ", size, " bytes that come from '", model_.name(parameter), "'")};
  std::string own;
  pager_.use({bytes});
  if (size <= kMostBytesInline && owners_.owns(parameter)) {
    const at::Tensor here = bytes.cpu();
    own.assign(static_cast<const char*>(here.const_data_ptr()), size);
  }
  std::vector<uint64_t> hashes;
  std::string first;
  const std::vector message{encode(hash_fingerprint(fingerprint)), own};
  for (const std::vector<std::string>& each : shards_.all_gather_object(ranks, call, message)) {
    hashes.push_back(decode<uint64_t>(each.front()));
    if (first.empty()) first = each.back();
  }
  require_agreement(ranks, call, hashes, fingerprint);
  if (size <= kMostBytesInline) {
    at::Tensor received = at::empty({size}, at::kByte);
    first.copy(static_cast<char*>(received.data_ptr()), size);
    return received;
  }
  if (!ranks_) call_ = call;
  const at::Device device = shards_.store().device();
  if (owners_.owns(parameter)) return from_source(parameter, bytes.to(device));
  return from_source(parameter, at::empty({size}, at::TensorOptions(at::kByte).device(device)));
}

std::vector<at::Tensor> UnfusedOptimizer::materialized() const {
  return transformed(materialized_, &Materialized::tensor);
}

std::vector<std::string> UnfusedOptimizer::all_gather(const std::string& text) {
  if (!ranks_) fail("the optimizer has no materialized parameters");
  return shards_.all_gather_object(*ranks_, call_, text);
}

void UnfusedOptimizer::before_sync(const std::string& call) const {
  if (!ranks_) return;
  fail(call, " was called inside ", call_,
       ", while the optimizer has the master weights; call it before or after, or wrap the "
       "optimizer's method after aliquot.prepare");
}

at::Tensor UnfusedOptimizer::new_flat(int parameter, bool with_data) const {
  const at::Tensor& meta = weights_.user_meta(parameter);
  const at::ScalarType type = exact_type(meta.scalar_type());
  if (with_data || meta.numel() == 0) return at::empty({meta.numel()}, meta.options().dtype(type));
  const auto bytes = static_cast<int64_t>(meta.numel() * c10::elementSize(type));
  const c10::Storage storage = new_storage(bytes, meta.device());
  at::Tensor placeholder = view_storage(storage, type, at::empty({meta.numel()}, at::kMeta));
  lock_storage(storage, kOnAnotherRank);
  return placeholder;
}

at::Tensor UnfusedOptimizer::read(StateKind what, int parameter, const at::Tensor& flat,
                                  bool everywhere) {
  owners_.read(what, parameter, flat);
  if (everywhere) from_source(parameter, flat);
  const at::Tensor& meta = weights_.user_meta(parameter);
  return flat.as_strided(meta.sizes(), meta.strides());
}

at::Tensor UnfusedOptimizer::read_paged(StateKind what, int parameter, bool everywhere,
                                        const c10::Storage& kept) {
  const at::Tensor& meta = weights_.user_meta(parameter);
  const at::ScalarType type = exact_type(meta.scalar_type());
  const auto bytes = static_cast<int64_t>(meta.numel() * c10::elementSize(type));
  const bool with_data = everywhere || owners_.owns(parameter);
  const bool is_sent =
      everywhere &&
      (shards_.mesh().splits_model() ||
       (shards_.layout().unit_of(parameter).owner >= 0 && shards_.communicator().size() > 1));
  if (with_data && !kept && !is_sent && !owners_.is_split(parameter) && pager_.takes(bytes)) {
    const auto source = [=, this](const at::Tensor& into) {
      owners_.read(what, parameter, into.view(type));
    };
    return view_storage(pager_.add_unread(bytes, source), type, meta);
  }
  const at::Tensor flat = kept ? view_storage(kept, type, at::empty({meta.numel()}, at::kMeta))
                               : new_flat(parameter, with_data);
  pager_.use({}, {flat});
  at::Tensor shaped = read(what, parameter, flat, everywhere);
  if (with_data) pager_.add({flat}, Kind::kBuffers);
  return shaped;
}

std::vector<UnfusedOptimizer::GradientInfo> UnfusedOptimizer::agree_on_gradients(
    const std::vector<int>& parameters) {
  std::vector<GradientInfo> own;
  for (const int parameter : parameters) {
    if (!shards_.local_shard(parameter).held) continue;
    const bool has = shards_.reducer().has(parameter);
    if (!has && !shards_.layout().parameters()[parameter].trainable) continue;
    own.push_back({parameter, has, has ? shards_.reducer().sparse_dims(parameter) : 0});
  }
  const bool by_owner = materialization_ == Materialization::kOwned;
  if (by_owner ? shards_.mesh().grid().tensor == 1 : !shards_.mesh().splits_model()) return own;
  std::map<int, GradientInfo> by_parameter;
  for (const std::vector<GradientInfo>& of_rank : shards_.all_gather_object(*ranks_, call_, own)) {
    for (const GradientInfo& info : of_rank) {
      if (by_owner && !shards_.local_shard(info.parameter).held) continue;
      GradientInfo& agreed = by_parameter.try_emplace(info.parameter, info).first->second;
      if (!agreed.has_gradient) agreed = info;
    }
  }
  return transformed(by_parameter, [](const auto& entry) { return entry.second; });
}

void UnfusedOptimizer::materialize_one(const GradientInfo& info) {
  const int parameter = info.parameter;
  Materialized& held = materialized_.emplace_back(info, weights_.user_tensor(parameter));
  const bool owned = owners_.owns(parameter);
  const bool whole = materialization_ == Materialization::kWhole;
  if (!owned && materialization_ == Materialization::kOwned) {
    // This rank may have a part to send.
    owners_.read(StateKind::kWeights, parameter, {});
    if (info.has_gradient) owners_.read(StateKind::kGradients, parameter, {});
    return;
  }

  // A view that the optimizer has kept goes on showing the weight, as in plain PyTorch.
  const auto found = masters_.find(parameter);
  const c10::Storage kept =
      found == masters_.end() ? c10::Storage() : c10::Storage(found->second.lock());
  const at::Tensor master = read_paged(StateKind::kWeights, parameter, whole, kept);
  show_instead(held.tensor, master);
  held.master = master.storage().getWeakStorageImpl();
  if ((owned || whole) && !pager_.has(master)) {
    const auto bytes = static_cast<int64_t>(master.nbytes()) * (info.has_gradient ? 2 : 1);
    held.entry = shards_.store().ledger()->record(Kind::kBuffers, bytes, true);
  }
  if (!info.has_gradient) return;

  // The shape of a sparse tensor's values depends on data, so it has no placeholder.
  const bool sparse = info.sparse_dims > 0;
  const bool everywhere = whole || (materialization_ == Materialization::kTraced && sparse);
  const at::Tensor dense = read_paged(StateKind::kGradients, parameter, everywhere);
  if (sparse) pager_.use({dense});
  held.tensor.mutable_grad() = sparse ? sparse_rows(dense, info.sparse_dims) : dense;
}

void UnfusedOptimizer::materialize(const OptimizerSpec& optimizer, const Communicator& ranks,
                                   const std::string& call) {
  ShardStore& store = shards_.store();
  const std::vector<int> parameters = model_.table().indices_of(optimizer);
  ranks_ = ranks;
  materialization_ = optimizer.materialization;
  call_ = call;
  auto on_error = c10::make_scope_exit([&] { cancel(); });
  std::vector<int> with_gradients = parameters;
  std::erase_if(with_gradients, [&](int parameter) { return !shards_.reducer().has(parameter); });
  for (const int parameter : with_gradients)
    store.ensure_low_bits(store.layout().parameters()[parameter].unit);
  model_.all_gather_gradients(with_gradients);
  // The optimizer may read from any rank, so all state buffers must be there.
  shards_.barrier(call);
  if (materialization_ != Materialization::kOwned && ranks.job_ranks().size() > 1) {
    const std::string own = random_states(store.device());
    if (const std::string first = all_gather(own).front(); first != own) {
      own_random_states_ = own;
      set_random_states(store.device(), first);
    }
  }
  for (const GradientInfo& info : agree_on_gradients(parameters)) materialize_one(info);
  on_error.release();
  model_.params().allow_merging_early(false);
}

void UnfusedOptimizer::cancel() {
  materialized_.clear();
  ranks_.reset();
  if (!own_random_states_.empty()) {
    set_random_states(shards_.store().device(), std::exchange(own_random_states_, {}));
  }
  model_.params().allow_merging_early(true);
}

std::vector<UnfusedOptimizer::Change> UnfusedOptimizer::find_changes(Purpose purpose) {
  using Type = Change::Type;
  std::vector<Change> changes;
  for (const Materialized& held : materialized_) {
    const int parameter = held.info.parameter;
    const at::Tensor& meta = weights_.user_meta(parameter);
    if (held.tensor.sizes() != meta.sizes()) {
      fail(call_, " gave parameter '", model_.name(parameter), "' the shape ", held.tensor.sizes(),
           ", but it was prepared with ", meta.sizes());
    }
    if (materialization_ == Materialization::kOwned) changes.push_back({Type::kWeights, parameter});
    if (materialization_ == Materialization::kOwned || !model_.owns(parameter)) continue;
    const bool method = purpose == Purpose::kMethod;
    const bool owned = owners_.owns(parameter);
    const auto stored = [&](StateKind what, bool is_needed) {
      return is_needed ? read(what, parameter, new_flat(parameter, owned)) : at::Tensor();
    };
    const at::Tensor old_weight = stored(StateKind::kWeights, method);
    const at::Tensor old_gradient = stored(StateKind::kGradients, method && held.info.has_gradient);
    if (!owned) continue;
    if (method) pager_.use({held.tensor});
    if (!method || !has_same_values(held.tensor.detach(), old_weight))
      changes.push_back({Type::kWeights, parameter});
    const at::Tensor& gradient = held.tensor.grad();
    if (gradient.defined()) pager_.use({gradient.is_sparse() ? gradient._values() : gradient});
    if (!held.info.has_gradient) {
      if (method && gradient.defined()) changes.push_back({Type::kRewrittenGradient, parameter});
    } else if (!gradient.defined()) {
      changes.push_back({Type::kDroppedGradient, parameter});
    } else if (gradient.is_sparse() ? gradient._nnz() == 0 : !gradient.any().item<bool>()) {
      changes.push_back({Type::kZeroedGradient, parameter});
    } else if (method && !has_same_values(gradient.to_dense(), old_gradient)) {
      changes.push_back({Type::kRewrittenGradient, parameter});
    }
  }
  return changes;
}

void UnfusedOptimizer::store_weights(const std::set<int>& changed) {
  const bool whole = materialization_ == Materialization::kWhole;
  // Each is let go once it is stored, or the pager would write it to its tier again.
  for (; !materialized_.empty(); materialized_.pop_front()) {
    const Materialized& held = materialized_.front();
    const int parameter = held.info.parameter;
    if (!changed.contains(parameter)) continue;
    const at::Tensor result = held.tensor.detach();
    // The first master weight can no longer be read from the shards.
    const c10::Storage first = held.master ? c10::Storage(held.master->lock()) : c10::Storage();
    pager_.use({}, {result, first && !lies_in(result, first) ? whole_storage(first) : result});
    // Ranks may round differently, or draw from generators of their own.
    if (whole) copy_buffers_from_rank_0(shards_, {{"", result}}, call_, /*in_step_group=*/true);
    owners_.write(parameter, result, whole);

    const at::Tensor& meta = weights_.user_meta(parameter);
    masters_.erase(parameter);
    if (materialization_ != Materialization::kOwned && !find_tag(result) &&
        result.strides() == meta.strides() &&
        result.scalar_type() == exact_type(meta.scalar_type()) &&
        result.storage().nbytes() == result.nbytes()) {
      masters_.emplace(parameter, result.storage().getWeakStorageImpl());
    }
  }
  pager_.detach_sources();
  shards_.store().finish_writes();
}

std::vector<int> UnfusedOptimizer::write_back(Purpose purpose) {
  using Type = Change::Type;
  std::map<Type, std::set<int>> all;
  {
    const auto put_back = c10::make_scope_exit([&] { cancel(); });
    // An optimizer may read parameters that it has no gradient for, so the shards change only now.
    const Communicator& ranks =
        materialization_ == Materialization::kOwned ? shards_.communicator() : *ranks_;
    for (const auto& of_rank : shards_.all_gather_object(ranks, call_, find_changes(purpose))) {
      for (const auto [type, parameter] : of_rank) all[type].insert(parameter);
    }
    // A method that changes weights is a step, after which gradients are of no more use.
    if (!all.contains(Type::kWeights) && all.contains(Type::kRewrittenGradient)) {
      fail(call_, " changes the gradient of '", model_.name(*all[Type::kRewrittenGradient].begin()),
           "', which has been summed into shards; change gradients inside the optimizer's step, "
           "or clip them with max_grad_norm=");
    }
    store_weights(all[Type::kWeights]);
  }

  std::vector<int> changed(all[Type::kWeights].begin(), all[Type::kWeights].end());
  std::erase_if(changed, [&](int parameter) { return !shards_.local_shard(parameter).held; });
  model_.publish_weights(changed, call_);

  const std::set<int>& dropped = all[Type::kDroppedGradient];
  const std::set<int>& zeroed = all[Type::kZeroedGradient];
  for (const int parameter : dropped) weights_.user_tensor(parameter).mutable_grad().reset();
  for (const int parameter : zeroed)
    model_.gradients().zero(parameter, weights_.user_tensor(parameter).grad());
  if (!dropped.empty() || !zeroed.empty()) model_.announce_cleared_gradients();
  return changed;
}

}  // namespace aliquot
