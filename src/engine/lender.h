#pragma once

#include <list>

#include "engine/lending.h"
#include "internals/tensors.h"
#include "params/binding.h"

namespace aliquot {

/// Lends parameters to an optimizer that the engine has no kernel for. During a loan they show
/// whole fp32 master weights and summed gradients; the shards change only when it ends.
///
/// For the training thread. Collective members involve the `ranks` of the loan.
class Lender {
 public:
  /// What the optimizer's code is: a step is taken to change every parameter that it is lent.
  enum class Purpose : uint8_t { kStep, kMethod };

  explicit Lender(Binding& binding);
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender();

  /// Notes an optimizer that runs whole, and has rank 0 say why and what that costs.
  void expect_whole(const std::string& name, const std::string& reason,
                    const std::vector<int>& parameters);
  /// What such optimizers may need on this rank, beyond what divided ones would.
  int64_t whole_bytes() const { return whole_bytes_; }

  /// Collective, once the gradients are summed. Unless `lending` is kOwned, torch's generators
  /// give the first rank's numbers until the loan ends.
  void lend(const std::vector<int>& parameters, Lending lending, const Assembly& ranks,
            const std::string& call);
  /// Collective. Stores the weights, and clears the gradients that the optimizer cleared. Gives the
  /// parameters that may have changed, on any rank of the data group.
  std::vector<int> take_back(Purpose purpose);
  /// Ends the loan, if there is one, and stores nothing.
  void cancel();
  /// Throws during a loan, when `call` would take the lent tensors for the model's.
  void require_idle(const std::string& call) const;

  /// Collective, during a loan. Gives every rank's `text`.
  std::vector<std::string> exchange(const std::string& text);
  /// Collective over the ranks that step together. Gives `bytes` as the owner of `parameter` has
  /// them, on any device. Other ranks may pass a placeholder.
  at::Tensor broadcast(int parameter, const at::Tensor& bytes, const Assembly& ranks,
                       const std::string& call);
  /// The parameters that are on loan.
  std::vector<at::Tensor> lent() const;
  /// Those of the loan; empty outside one.
  const std::optional<Assembly>& ranks() const { return ranks_; }

 private:
  class Loan;
  struct Terms;
  struct Outcome;

  bool owns(int parameter) const;
  /// Whether this is the one rank that sends it to the others.
  bool is_source(int parameter) const;
  /// Collective, straight after a meeting. `own` is flat, and has values at the source.
  at::Tensor from_source(int parameter, const at::Tensor& own);
  std::vector<Terms> agree_on_terms(const std::vector<int>& parameters);
  at::Tensor read_master(int parameter, const at::Tensor& into);
  at::Tensor read_gradient(int parameter, const at::Tensor& into);
  at::Tensor new_flat(int parameter, bool with_data) const;
  void open_loan(const Terms& terms);
  Outcome examine_loans(Purpose purpose);
  void store_weights(const std::vector<int>& changed);

  Binding& binding_;
  int64_t whole_bytes_ = 0;
  /// By parameter: the storage that it last showed, which the optimizer may have kept a view of.
  std::map<int, WeakStorage> masters_;

  std::optional<Assembly> ranks_;
  Lending lending_ = Lending::kOwned;
  std::string call_;
  std::list<Loan> loans_;
  /// This rank's generators' states, if it has taken another rank's.
  std::string own_random_states_;
};

/// The error of a read of a placeholder.
inline constexpr const char* kOnAnotherRank =
    "this tensor belongs to an optimizer that is divided among the ranks, and its values are on "
    "another rank; have all ranks call optimizer.state_dict() and optimizer.load_state_dict()";

}  // namespace aliquot
