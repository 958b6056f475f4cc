// [Note: using gradients]
// As under DistributedDataParallel, `.grad` is the mean over ranks, any one rank may read it, and
// all ranks edit it alike. But the ranks do not meet at the end of backward, and the reduction is
// finished only when somebody needs it. So a rank that uses a gradient *interrupts* the others (see
// [Note: negotiation]), who get to a sync point sooner or later: their own use of a gradient, the
// step, or a collective of the user's. All then finish the reduction, and serve one request: reads
// before edits, and first those of the ranks that have made the fewest backward passes.
//
// Once it is finished, a rank has every gradient's norm, and reads the shards one-sidedly. They
// cannot change meanwhile, as no round runs while that rank's queue is empty.
#pragma once

#include "shard/reduced_gradients.h"
#include "step/policy.h"

namespace aliquot {

/// Gives the program one model's reduced gradients; see [Note: using gradients]. For the training
/// thread, whose operators must be the engine's own meanwhile.
class GradientAccess {
 public:
  GradientAccess(ShardedModel& model, StepPolicy& policy, const UnfusedOptimizer& unfused);
  GradientAccess(const GradientAccess&) = delete;
  GradientAccess& operator=(const GradientAccess&) = delete;
  ~GradientAccess();

  /// Throws unless `placeholder` can stand for the parameter's gradient now.
  void require_usable(int parameter, const at::Tensor& placeholder) const;

  /// Finishes the reduction, and takes the norms of this `order`. Every parameter for which any
  /// rank has a gradient then has a `.grad`.
  void reduce(double order);
  /// Collective. Does that for all ranks at once, however many passes each has made.
  void reduce_together();
  /// `order` is positive, and may be infinite.
  double norm(int parameter, double order);
  /// A copy of the whole gradient, in the `exact_type`.
  at::Tensor gather(int parameter);

  /// Collective. Multiplies gradients, and touches no memory.
  void scale(const std::vector<std::pair<int, double>>& factors);
  /// Collective. Edits are of the local gradient. `description` must be the same on all ranks.
  void edit(const std::vector<std::pair<int, GradientEdit>>& edits, const std::string& description);

  /// Before this rank waits for the others outside the engine, in `call`: if they may need it for
  /// their gradients, waits until they do not. Gives whether it has waited.
  bool serve_before(const std::string& call) const;

  const Weights& weights() const { return model_.weights(); }

  /// Called before an operator of the program's is given a whole gradient, and may throw.
  std::function<void()> before_gather = [] {};

 private:
  /// What a rank has come for.
  struct Use {
    enum class Type : uint8_t { kNothing, kNorms, kGather, kEdit };
    static constexpr int64_t kOwnPasses = -1;
    Type type = Type::kNothing;
    double order = 2;
    int parameter = 0;
    std::string description = {};
    /// The rank's backward passes, but in a collective call.
    int64_t passes = kOwnPasses;
    bool reduced = true;
    bool out_of_memory = false;
    auto fields() {
      return std::tie(type, order, parameter, description, passes, reduced, out_of_memory);
    }
  };

  void require_readable() const;
  /// Whether the shard group's part of the gradient can be read without the other ranks.
  bool is_at_hand(int parameter) const;
  bool has_norms(double order) const;
  /// Interrupts the other ranks until `use` has been served.
  void request(Use use);
  /// Collective: the handler of an interrupt.
  void serve();
  void serve_reads(const Communicator& group, const std::vector<Use>& uses);
  /// `ranks` has a job rank for each use.
  void require_one_edit(const std::vector<int>& ranks, const std::vector<Use>& uses) const;
  /// Collective.
  void take_norms(double order);

  ShardedModel& model_;
  StepPolicy& policy_;
  /// While its code runs, the gradients are reduced, and some `.grad`s are its own copies.
  const UnfusedOptimizer& unfused_;
  /// This rank's, until it is served.
  Use wanted_;
  at::Tensor gathered_;
  /// By order and by parameter, and the count of reductions at which they were taken.
  std::map<double, std::vector<double>> norms_;
  int64_t norms_at_ = -1;
};

}  // namespace aliquot
