#pragma once

#include <list>
#include <set>

#include "step/owners.h"
#include "step/pager.h"
#include "step/step_bytes.h"

namespace aliquot {

/// Runs the code of an optimizer that the engine has no kernel for. Meanwhile its parameters are
/// materialized: they have whole fp32 master weights and reduced gradients, and the shards change
/// only when they are written back. If the optimizer is offloaded, those tensors are the pager's.
///
/// For the training thread. Collective members involve the `ranks` given to `materialize`.
class UnfusedOptimizer final : public SyncListener {
 public:
  /// What the optimizer's code is: a step is taken to change every parameter that it has.
  enum class Purpose : uint8_t { kStep, kMethod };

  /// Collective over the job. Rank 0 says which of `optimizers` run whole on every rank, why, and
  /// what that costs.
  UnfusedOptimizer(ShardedModel& model, const std::vector<OptimizerSpec>& optimizers);
  ~UnfusedOptimizer() override;

  const Owners& owners() const { return owners_; }
  Pager& pager() { return pager_; }
  const StepBytes& step_bytes() const { return step_bytes_; }
  /// Tells the ledger how much state the unfused optimizers hold that is not the pager's.
  void count_state(int64_t bytes);

  /// Views that an optimizer kept under `earlier` go on showing the weights. `places` are the
  /// parameters' indices here, by their indices there.
  void take_over(const UnfusedOptimizer& earlier, const std::map<int, int>& places);

  /// Collective, once the gradients are reduced and clipped. Materializes, steps and writes back.
  void step(const OptimizerSpec& optimizer, const Communicator& ranks);

  /// Collective, once the gradients are reduced. If all ranks run the same code, torch's generators
  /// give the first rank's values until the parameters are written back.
  void materialize(const OptimizerSpec& optimizer, const Communicator& ranks,
                   const std::string& call);
  /// Collective. Stores the weights, and clears the gradients that the optimizer cleared. Gives the
  /// parameters that may have changed, on any rank of the data group.
  std::vector<int> write_back(Purpose purpose);
  /// Puts any materialized parameters back as they were, and stores nothing.
  void cancel();
  /// Throws while parameters are materialized, as `call` would take their tensors for the model's.
  void before_sync(const std::string& call) const override;

  /// Collective, while parameters are materialized. Gives every rank's `text`.
  std::vector<std::string> all_gather(const std::string& text);
  /// Gives `bytes` as the owner of `parameter` has them, on any device; other ranks may pass a
  /// placeholder. While nothing is materialized, it is collective over `step_ranks`.
  at::Tensor broadcast(int parameter, const at::Tensor& bytes, const Communicator& step_ranks,
                       const std::string& call);
  std::vector<at::Tensor> materialized() const;

 private:
  class Materialized;
  struct GradientInfo;
  struct Change;

  /// Collective, straight after a barrier. `own` is flat, and has values at the source.
  at::Tensor from_source(int parameter, const at::Tensor& own);
  std::vector<GradientInfo> agree_on_gradients(const std::vector<int>& parameters);
  /// Fills `flat` with the master weights or the gradient, at the owner or, collectively,
  /// `everywhere`. Gives it in the parameter's shape.
  at::Tensor read(StateKind what, int parameter, const at::Tensor& flat, bool everywhere = false);
  /// `read` into a new tensor, or `kept`, which is the pager's if that is on.
  at::Tensor read_paged(StateKind what, int parameter, bool everywhere,
                        const c10::Storage& kept = {});
  at::Tensor new_flat(int parameter, bool with_data) const;
  void materialize_one(const GradientInfo& info);
  std::vector<Change> find_changes(Purpose purpose);
  void store_weights(const std::set<int>& changed);

  ShardedModel& model_;
  Shards& shards_ = model_.shards();
  Weights& weights_ = model_.weights();
  Owners owners_;
  Pager pager_;
  StepBytes step_bytes_;
  Ledger::Entry state_;
  /// By parameter: the storage that it last had, which the optimizer may have kept a view of.
  std::map<int, WeakStorage> masters_;

  /// Set while parameters are materialized.
  std::optional<Communicator> ranks_;
  Materialization materialization_ = Materialization::kOwned;
  std::string call_;
  std::list<Materialized> materialized_;
  /// This rank's generators' states, if it has taken another rank's.
  std::string own_random_states_;
};

/// The error of a read of a placeholder.
inline constexpr const char* kOnAnotherRank =
    "this tensor belongs to an optimizer that is divided among the ranks, and its values are on "
    "another rank; have all ranks call optimizer.state_dict() and optimizer.load_state_dict()";

}  // namespace aliquot
