#include "engine/foreign.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>

#include <deque>

#include "graph/intercept.h"
#include "optim/pieces.h"

namespace aliquot {
namespace {

/// Undoes Gradients' densifying: the rows that no rank had are -0 throughout.
at::Tensor sparsify(const at::Tensor& dense, int sparse_dims) {
  std::vector<int64_t> shape(dense.sizes().begin(), dense.sizes().begin() + sparse_dims);
  shape.push_back(-1);
  const at::Tensor present = (dense != 0).logical_or(~dense.signbit()).reshape(shape).any(-1);
  return at::sparse_coo_tensor(present.nonzero().t(), dense.index({present}), dense.sizes(),
                               dense.options().layout(at::kSparse), /*is_coalesced=*/true);
}

/// Puts a parameter back as it was when it ends, whatever the optimizer does.
class Loan {
 public:
  Loan(Binding& binding, int parameter)
      : tensor_(binding.weights().tensor(parameter)),
        shown_(tensor_.variable_data()),
        gradient_(std::exchange(tensor_.mutable_grad(), {})) {
    Shards& shards = binding.shards();
    const std::vector<Piece> pieces = own_pieces(shards, parameter, INT64_MAX);
    if (pieces.empty()) return;
    const Layout::Parameter& entry = shards.layout().parameters()[parameter];
    const auto fresh = [&] {
      return at::empty({entry.numel()}, shown_.options().dtype(exact_type(shown_.scalar_type())));
    };
    const at::Tensor master = fresh();
    const at::Tensor gradient = shards.reducer().has(parameter) ? fresh() : at::Tensor();
    for (const Piece& piece : pieces) {
      const Range range = piece.range.shifted(-entry.range.begin);
      Lease weights = lease_weights(shards.store(), piece, Access::kRead, master.device());
      sum({part(master, range)}, {{weights.values()}});
      if (!gradient.defined()) continue;
      Lease gradients = lease_gradients(shards, piece, master.device());
      sum({part(gradient, range)}, {{gradients.values(), piece.factor}});
    }
    entry_ = shards.store().ledger()->record(
        Kind::kBuffers, static_cast<int64_t>(master.nbytes()) * (gradient.defined() ? 2 : 1), true);
    show_instead(tensor_, binding.weights().unflatten(parameter, master));
    owned_ = true;
    if (!gradient.defined()) return;
    const at::Tensor shaped = binding.weights().unflatten(parameter, gradient);
    const int sparse_dims = shards.reducer().sparse_dims(parameter);
    tensor_.mutable_grad() = sparse_dims > 0 ? sparsify(shaped, sparse_dims) : shaped;
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    show_instead(tensor_, shown_);
    tensor_.mutable_grad() = gradient_;
  }

  bool owned() const { return owned_; }

 private:
  at::Tensor tensor_;
  at::Tensor shown_;
  at::Tensor gradient_;
  Ledger::Entry entry_;
  bool owned_ = false;
};

}  // namespace

std::vector<int> run_foreign_optimizer(Binding& binding, const std::vector<int>& parameters,
                                       const std::function<void()>& step, const std::string& call) {
  Shards& shards = binding.shards();
  std::vector<int> lent;
  std::deque<Loan> loans;
  {
    const Stopwatch watch(shards.times().update);
    for (const int parameter : parameters) {
      if (!shards.portion(parameter).held) continue;
      if (!shards.reducer().has(parameter) && !shards.layout().parameters()[parameter].trainable)
        continue;
      lent.push_back(parameter);
      loans.emplace_back(binding, parameter);
    }
    binding.allow_merging_early(false);
    const Intercepted users_code;
    step();
  }
  // An optimizer may read parameters that it has no gradient for, so the shards change only now.
  shards.meet(call);
  for (size_t i = 0; i < lent.size(); ++i) {
    if (!loans[i].owned()) continue;
    const at::Tensor result = binding.weights().tensor(lent[i]).detach();
    shards.store().write_weights(lent[i], binding.weights().flatten(lent[i], result));
  }
  return lent;
}

}  // namespace aliquot
