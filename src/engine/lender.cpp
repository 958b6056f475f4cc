#include "engine/lender.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>

#include <set>

#include "engine/agreement.h"
#include "internals/generators.h"
#include "optim/pieces.h"

namespace aliquot {
namespace {

// The weight, the gradient, two moments and a temporary, in fp32.
constexpr int64_t kWholeBytesAnElement = 20;
// So few bytes travel with the ranks' check of each other, which saves a round trip.
constexpr int64_t kMostBytesInNote = 64;

/// Undoes Gradients' densifying: the rows that no rank had are -0 throughout.
at::Tensor sparse_rows(const at::Tensor& dense, int sparse_dims) {
  std::vector<int64_t> shape(dense.sizes().begin(), dense.sizes().begin() + sparse_dims);
  shape.push_back(-1);
  const at::Tensor present = (dense != 0).logical_or(~dense.signbit()).reshape(shape).any(-1);
  return at::sparse_coo_tensor(present.nonzero().t(), dense.index({present}), dense.sizes(),
                               dense.options().layout(at::kSparse), /*is_coalesced=*/true);
}

at::Tensor shaped_as(const at::Tensor& form, const at::Tensor& flat) {
  return flat.as_strided(form.sizes(), form.strides());
}

bool has_same_numbers(const at::Tensor& one, const at::Tensor& other) {
  return ((one == other) | (one.isnan() & other.isnan())).all().item<bool>();
}

std::set<int> units_holding(const Layout& layout, const std::vector<int>& parameters) {
  std::set<int> units;
  for (const int parameter : parameters) units.insert(layout.parameters()[parameter].unit);
  return units;
}

}  // namespace

struct Lender::Terms {
  int parameter = 0;
  bool has_gradient = false;
  int sparse_dims = 0;

  auto fields() { return std::tie(parameter, has_gradient, sparse_dims); }
};

/// What the optimizer did, by parameter.
struct Lender::Outcome {
  std::vector<int> changed;
  std::vector<int> dropped;
  std::vector<int> zeroed;
  /// Their gradients have other values.
  std::vector<int> rewritten;

  auto fields() { return std::tie(changed, dropped, zeroed, rewritten); }
};

/// Puts a parameter back as it was when it ends, whatever the optimizer does.
class Lender::Loan {
 public:
  Loan(const Terms& agreed, at::Tensor parameter)
      : terms(agreed),
        tensor(std::move(parameter)),
        shown_(tensor.variable_data()),
        gradient_(std::exchange(tensor.mutable_grad(), {})) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    show_instead(tensor, shown_);
    tensor.mutable_grad() = gradient_;
  }

  Terms terms;
  at::Tensor tensor;
  Ledger::Entry entry;

 private:
  at::Tensor shown_;
  at::Tensor gradient_;
};

Lender::Lender(Binding& binding) : binding_(binding) {}

Lender::~Lender() = default;

void Lender::expect_whole(const std::string& name, const std::string& reason,
                          const std::vector<int>& parameters) {
  int64_t elements = 0;
  int64_t elsewhere = 0;
  for (const int parameter : parameters) {
    if (!binding_.weights().shown(parameter).requires_grad()) continue;
    const int64_t count = binding_.weights().shown_form(parameter).numel();
    elements += count;
    elsewhere += owns(parameter) ? 0 : count;
  }
  whole_bytes_ += elsewhere * kWholeBytesAnElement;
  if (reason.empty() || binding_.shards().mesh().world().rank() != 0) return;
  notice(concat(name, " runs whole on every rank, as ", reason,
                ": each rank keeps all of its state, and ", format_bytes(8 * elements),
                " of fp32 weights and gradients during a step"));
}

bool Lender::owns(int parameter) const {
  const Shards& shards = binding_.shards();
  const int owner = shards.layout().unit_of(parameter).owner;
  return shards.portion(parameter).held && (owner < 0 || owner == shards.channel().rank());
}

bool Lender::is_source(int parameter) const {
  const Shards& shards = binding_.shards();
  return shards.portion(parameter).first &&
         shards.channel().rank() == std::max(shards.layout().unit_of(parameter).owner, 0);
}

at::Tensor Lender::from_source(int parameter, const at::Tensor& own) {
  Shards& shards = binding_.shards();
  if (own.numel() == 0) return own;
  if (shards.mesh().splits_model()) {
    const at::Tensor given = is_source(parameter) ? own : own.narrow(0, 0, 0);
    for (const at::Tensor& each : shards.mesh().everyone().all_gather(given, call_)) {
      if (each.numel() > 0 && !is_source(parameter)) own.copy_(each);
    }
  } else if (const int owner = shards.layout().unit_of(parameter).owner; owner >= 0) {
    shards.broadcast(own, owner);
  }
  return own;
}

at::Tensor Lender::broadcast(int parameter, const at::Tensor& bytes, const Assembly& ranks,
                             const std::string& call) {
  const int64_t size = bytes.numel();
  Shards& shards = binding_.shards();
  const std::vector<std::string> facts{concat("the optimizer needs ", size,
                                              " bytes that come from '",
                                              shards.layout().parameters()[parameter].name, "'")};
  struct Request {
    uint64_t facts = 0;
    std::string bytes = {};

    auto fields() { return std::tie(facts, bytes); }
  } own{hash_facts(facts)};
  if (size <= kMostBytesInNote && owns(parameter)) {
    const at::Tensor here = bytes.cpu();
    own.bytes.assign(static_cast<const char*>(here.const_data_ptr()), size);
  }
  std::vector<uint64_t> hashes;
  std::string first;
  for (const Request& each : shards.meet(ranks, call, own)) {
    hashes.push_back(each.facts);
    if (first.empty()) first = each.bytes;
  }
  require_agreement(ranks, call, hashes, facts);
  if (size <= kMostBytesInNote) {
    at::Tensor received = at::empty({size}, at::kByte);
    first.copy(static_cast<char*>(received.data_ptr()), size);
    return received;
  }
  if (!ranks_) call_ = call;
  const at::Device device = shards.store().device();
  if (owns(parameter)) return from_source(parameter, bytes.to(device));
  return from_source(parameter, at::empty({size}, at::TensorOptions(at::kByte).device(device)));
}

std::vector<at::Tensor> Lender::lent() const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(loans_.size());
  for (const Loan& loan : loans_) tensors.push_back(loan.tensor);
  return tensors;
}

std::vector<std::string> Lender::exchange(const std::string& text) {
  if (!ranks_) fail("the optimizer has not been lent its parameters");
  return binding_.shards().meet(*ranks_, call_, text);
}

void Lender::require_idle(const std::string& call) const {
  if (!ranks_) return;
  fail(call, " was called inside ", call_,
       ", while the optimizer has the master weights; call it before or after, or wrap the "
       "optimizer's method after aliquot.prepare");
}

at::Tensor Lender::new_flat(int parameter, bool with_data) const {
  const at::Tensor& form = binding_.weights().shown_form(parameter);
  const at::ScalarType type = exact_type(form.scalar_type());
  if (with_data || form.numel() == 0) return at::empty({form.numel()}, form.options().dtype(type));
  const auto bytes = static_cast<int64_t>(form.numel() * c10::elementSize(type));
  const c10::Storage storage = new_storage(bytes, form.device());
  at::Tensor placeholder = view_storage(storage, type, at::empty({form.numel()}, at::kMeta));
  lock_storage(storage, kOnAnotherRank);
  return placeholder;
}

at::Tensor Lender::read_master(int parameter, const at::Tensor& into) {
  Shards& shards = binding_.shards();
  const int64_t begin = shards.layout().parameters()[parameter].range.begin;
  for (const Piece& piece : own_pieces(shards, parameter, INT64_MAX)) {
    Lease weights = lease_weights(shards.store(), piece, Access::kRead, into.device());
    sum({part(into, piece.range.shifted(-begin))}, {{weights.values()}});
  }
  return into;
}

at::Tensor Lender::read_gradient(int parameter, const at::Tensor& into) {
  Shards& shards = binding_.shards();
  const int64_t begin = shards.layout().parameters()[parameter].range.begin;
  for (const Piece& piece : own_pieces(shards, parameter, INT64_MAX)) {
    Lease gradients = lease_gradients(shards, piece, into.device());
    sum({part(into, piece.range.shifted(-begin))}, {{gradients.values(), piece.factor}});
  }
  return into;
}

std::vector<Lender::Terms> Lender::agree_on_terms(const std::vector<int>& parameters) {
  Shards& shards = binding_.shards();
  std::vector<Terms> own;
  for (const int parameter : parameters) {
    if (!shards.portion(parameter).held) continue;
    const bool has = shards.reducer().has(parameter);
    if (!has && !shards.layout().parameters()[parameter].trainable) continue;
    own.push_back({parameter, has, has ? shards.reducer().sparse_dims(parameter) : 0});
  }
  if (lending_ == Lending::kOwned || !shards.mesh().splits_model()) return own;
  std::map<int, Terms> by_parameter;
  for (const std::vector<Terms>& of_rank : shards.meet(*ranks_, call_, own)) {
    for (const Terms& terms : of_rank) by_parameter.emplace(terms.parameter, terms);
  }
  own.clear();
  for (const auto& [parameter, terms] : by_parameter) own.push_back(terms);
  return own;
}

void Lender::open_loan(const Terms& terms) {
  const int parameter = terms.parameter;
  const at::Tensor& form = binding_.weights().shown_form(parameter);
  Loan& loan = loans_.emplace_back(terms, binding_.weights().shown(parameter));
  const bool owned = owns(parameter);
  const bool whole = lending_ == Lending::kWhole;
  if (!owned && lending_ == Lending::kOwned) return;

  // A view that the optimizer has kept goes on showing the weight, as in plain PyTorch.
  at::Tensor master = new_flat(parameter, owned || whole);
  if (const auto found = masters_.find(parameter); found != masters_.end()) {
    if (auto kept = found->second.lock()) {
      master = view_storage(c10::Storage(std::move(kept)), master.scalar_type(), master);
    }
  }
  if (owned) read_master(parameter, master);
  if (whole) from_source(parameter, master);
  show_instead(loan.tensor, shaped_as(form, master));
  if (owned || whole) {
    const auto bytes = static_cast<int64_t>(master.nbytes()) * (terms.has_gradient ? 2 : 1);
    loan.entry = binding_.shards().store().ledger()->record(Kind::kBuffers, bytes, true);
  }
  if (!terms.has_gradient) return;

  // The shape of a sparse tensor's values depends on data, so it has no placeholder.
  const bool everywhere = whole || (lending_ == Lending::kTraced && terms.sparse_dims > 0);
  const at::Tensor gradient = new_flat(parameter, owned || everywhere);
  if (owned) read_gradient(parameter, gradient);
  if (everywhere) from_source(parameter, gradient);
  const at::Tensor shaped = shaped_as(form, gradient);
  loan.tensor.mutable_grad() =
      terms.sparse_dims > 0 ? sparse_rows(shaped, terms.sparse_dims) : shaped;
}

void Lender::lend(const std::vector<int>& parameters, Lending lending, const Assembly& ranks,
                  const std::string& call) {
  Shards& shards = binding_.shards();
  Store& store = shards.store();
  ranks_ = ranks;
  lending_ = lending;
  call_ = call;
  try {
    std::vector<int> with_gradients;
    for (const int parameter : parameters) {
      if (shards.reducer().has(parameter)) with_gradients.push_back(parameter);
    }
    for (const int unit : units_holding(store.layout(), with_gradients)) {
      if (is_half(store.layout().units()[unit].format)) store.ensure(Plane::kWeightsRest, unit);
      if (store.policy().optimizer == Placement::kWhole)
        shards.all_gather(Plane::kGradients, Plane::kLocal, unit);
    }
    // The optimizer may read from any rank, so all planes must be there.
    shards.meet(call);
    if (lending != Lending::kOwned && ranks.ranks().size() > 1) {
      const std::string own = random_states(store.device());
      if (const std::string first = exchange(own).front(); first != own) {
        own_random_states_ = own;
        set_random_states(store.device(), first);
      }
    }
    for (const Terms& terms : agree_on_terms(parameters)) open_loan(terms);
  } catch (...) {
    cancel();
    throw;
  }
  binding_.allow_merging_early(false);
}

void Lender::cancel() {
  loans_.clear();
  ranks_.reset();
  if (!own_random_states_.empty()) {
    set_random_states(binding_.shards().store().device(), std::exchange(own_random_states_, {}));
  }
  binding_.allow_merging_early(true);
}

Lender::Outcome Lender::examine_loans(Purpose purpose) {
  Outcome outcome;
  for (const Loan& loan : loans_) {
    const int parameter = loan.terms.parameter;
    const at::Tensor& form = binding_.weights().shown_form(parameter);
    if (loan.tensor.sizes() != form.sizes()) {
      fail(call_, " gave parameter '", binding_.shards().layout().parameters()[parameter].name,
           "' the shape ", loan.tensor.sizes(), ", but it was prepared with ", form.sizes());
    }
    if (lending_ == Lending::kOwned) outcome.changed.push_back(parameter);
    if (lending_ == Lending::kOwned || !owns(parameter)) continue;
    const bool method = purpose == Purpose::kMethod;
    const auto room = [&] { return new_flat(parameter, true); };
    if (!method ||
        !has_same_numbers(loan.tensor.detach(), shaped_as(form, read_master(parameter, room())))) {
      outcome.changed.push_back(parameter);
    }
    const at::Tensor& gradient = loan.tensor.grad();
    if (!loan.terms.has_gradient) {
      if (method && gradient.defined()) outcome.rewritten.push_back(parameter);
    } else if (!gradient.defined()) {
      outcome.dropped.push_back(parameter);
    } else if (gradient.is_sparse() ? gradient._nnz() == 0 : !gradient.any().item<bool>()) {
      outcome.zeroed.push_back(parameter);
    } else if (method && !has_same_numbers(gradient.to_dense(),
                                           shaped_as(form, read_gradient(parameter, room())))) {
      outcome.rewritten.push_back(parameter);
    }
  }
  return outcome;
}

void Lender::store_weights(const std::vector<int>& changed) {
  Shards& shards = binding_.shards();
  Weights& weights = binding_.weights();
  for (const int parameter : changed) {
    const at::Tensor result = weights.shown(parameter).detach();
    // Ranks may round differently, or draw from generators of their own.
    if (lending_ == Lending::kWhole && shards.mesh().grid().apart) {
      copy_buffers_from_leader(shards, {{"", result}}, false);
    } else if (lending_ == Lending::kWhole) {
      copy_buffers_from_rank_0(shards, {{"", result}}, call_);
    }
    if (owns(parameter))
      shards.store().write_weights(parameter, weights.flatten(parameter, result));

    const at::Tensor& form = weights.shown_form(parameter);
    masters_.erase(parameter);
    if (lending_ != Lending::kOwned && !find_tag(result) && result.strides() == form.strides() &&
        result.scalar_type() == exact_type(form.scalar_type()) &&
        result.storage().nbytes() == result.nbytes()) {
      masters_.emplace(parameter, result.storage().getWeakStorageImpl());
    }
  }
}

std::vector<int> Lender::take_back(Purpose purpose) {
  Shards& shards = binding_.shards();
  Weights& weights = binding_.weights();
  Outcome all;
  try {
    all = examine_loans(purpose);
    // An optimizer may read parameters that it has no gradient for, so the shards change only now.
    if (lending_ == Lending::kOwned) {
      shards.meet(call_);
    } else {
      const auto outcomes = shards.meet(*ranks_, call_, all);
      for (const auto list :
           {&Outcome::changed, &Outcome::dropped, &Outcome::zeroed, &Outcome::rewritten}) {
        std::set<int> joined;
        for (const Outcome& each : outcomes)
          joined.insert((each.*list).begin(), (each.*list).end());
        (all.*list).assign(joined.begin(), joined.end());
      }
    }
    // A method that changes weights is a step, after which gradients are of no more use.
    if (all.changed.empty() && !all.rewritten.empty()) {
      fail(call_, " changes the gradient of '",
           shards.layout().parameters()[all.rewritten.front()].name,
           "', which has been summed into shards; change gradients inside the optimizer's step, "
           "or clip them with max_grad_norm=");
    }
    store_weights(all.changed);
  } catch (...) {
    cancel();
    throw;
  }
  cancel();

  std::erase_if(all.changed, [&](int parameter) { return !shards.portion(parameter).held; });
  const Policy& policy = shards.store().policy();
  if (policy.optimizer != Placement::kWhole && policy.weights == Placement::kWhole) {
    shards.meet(call_);
    for (const int unit : units_holding(shards.layout(), all.changed)) {
      shards.all_gather(Plane::kWeights, Plane::kWeights, unit);
    }
  }
  shards.meet(call_);
  weights.refresh(all.changed);

  Gradients& gradients = binding_.gradients();
  for (const int parameter : all.dropped) weights.shown(parameter).mutable_grad().reset();
  for (const int parameter : all.zeroed) gradients.zero(parameter, weights.shown(parameter).grad());
  if (!all.dropped.empty() || !all.zeroed.empty()) {
    gradients.announce_clears();
    shards.channel().sequencer().post({NoteKind::kFence, 0, "zero_grad()"});
  }
  return all.changed;
}

}  // namespace aliquot
