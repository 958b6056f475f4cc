#pragma once

// [Note: expert parallelism]
// An expert's weights, gradients and optimizer state lie at its *home*: one rank of each expert
// group. That is only a way to cut the Layout, so the parameters are the model's as ever, and any
// code can still gather them on use.
//
// The model's own code for the experts runs at their homes. Before a layer the ranks meet at an
// optional sync point, and tell each other how many tokens go where. If they do not all come, or
// not to one layer, each computes for itself and the weights travel instead. The result is the
// same, so ranks may still make different numbers of passes.

#include "experts/dispatcher.h"
#include "experts/modules.h"
#include "params/sharded_params.h"

namespace aliquot {

/// One model's experts. For the thread that is running the model; all that runs them is collective
/// over the expert axis, and one operator to a pipeline.
class ExpertParallel : public std::enable_shared_from_this<ExpertParallel> {
 public:
  /// Tokens, and for each the numbers of its experts and their weights, along the last dimension.
  struct Routed {
    at::Tensor tokens;
    at::Tensor experts;
    at::Tensor weights;
  };
  /// The model's code for stacked experts. It is given slices of ExpertModule::parameters for some
  /// `experts`, whose numbers count from the first of those; or no slices, to run as it is.
  using RunStacked =
      std::function<at::Tensor(Range experts, const TensorList& slices, const Routed&)>;
  /// The model's code for a list of experts.
  struct Listed {
    std::function<at::Tensor(int expert, const at::Tensor& input)> run;
    /// The same for any rank's call, at the expert's home. It gives nothing if the expert's `state`
    /// is not the caller's, or if the call would change it.
    std::function<std::optional<at::Tensor>(int expert, const at::Tensor& input,
                                            const std::string& state)>
        serve;
  };

  /// One forward pass of the code that calls a list's experts, whichever of them it likes.
  class ListedPass {
   public:
    ListedPass(std::shared_ptr<ExpertParallel> owner, int module, Listed code);

    /// `state` describes all but its weights that the expert depends on.
    at::Tensor call(int expert, const at::Tensor& input, const std::string& state = "");
    /// Serves the other ranks until they too have finished. Gives what to use for `results`, the
    /// floating-point tensors that the code gives.
    TensorList finish(const TensorList& results);

   private:
    /// Whether tokens travel; the first time, the ranks meet to decide that.
    bool travels();
    /// Each rank's next call, if it has one. Gives nothing if none had any; or else this
    /// rank's result, which is undefined if the home would not compute it.
    std::optional<at::Tensor> round(int expert, const at::Tensor& input, const std::string& state);

    std::shared_ptr<ExpertParallel> owner_;
    int module_;
    Listed code_;
    /// The modes that calls are served under. A call under others is computed here.
    std::string modes_;
    bool has_met_ = false;
    std::optional<TokenDispatcher> dispatcher_;
  };

  ExpertParallel(const std::shared_ptr<ShardedParams>& params, const std::shared_ptr<Mesh>& mesh,
                 std::vector<ExpertModule> modules);

  ExpertParallel(const ExpertParallel&) = delete;
  ExpertParallel& operator=(const ExpertParallel&) = delete;
  ~ExpertParallel();

  /// Whose experts have `parameter`, and the index of their module. Null if nobody's have.
  static std::pair<std::shared_ptr<ExpertParallel>, int> of(const at::Tensor& parameter);

  const std::vector<ExpertModule>& modules() const { return modules_; }
  /// The index of the module of that name. Throws if there is none.
  int find(const std::string& name) const;

  /// The weighted sum of each token's experts. `state` describes all else that `run` depends on.
  at::Tensor run_stacked(int module, const Routed& routed, const RunStacked& run,
                         const std::string& state = "");

  /// While pipelines have different numbers of micro-batches, their ranks cannot wait to meet.
  void set_in_lockstep(bool in_lockstep) { in_lockstep_ = in_lockstep; }

 private:
  /// What a rank says when it comes to a layer.
  struct Arrival {
    /// Whatever must be the same on all ranks. Empty if its tokens cannot travel.
    std::string terms = {};
    /// By expert: how many tokens it has.
    std::vector<int64_t> counts = {};
    bool tokens_need_gradients = false;
    bool weights_need_gradients = false;

    auto fields() { return std::tie(terms, counts, tokens_need_gradients, weights_need_gradients); }
  };

  /// Gives all ranks' arrivals, or none if each is to compute for itself.
  std::vector<Arrival> meet(int module, Arrival own) const;
  /// Runs `body` as one operator that reads `inputs` and the module's weights.
  TensorList as_one_operator(int module, const TensorList& inputs,
                             const std::function<TensorList()>& body) const;
  TokenDispatcher dispatcher_for(int module) const;
  TensorList finish(int module, TokenDispatcher& dispatcher, const TensorList& results) const;
  bool trains(int module) const;
  /// Throws if the model has gone.
  std::shared_ptr<ShardedParams> params() const;
  /// This thread's grad mode and autocast.
  std::string modes() const;
  /// Tries the module's code, whenever its `terms` are new; see weighted_sum.h.
  bool is_weighted_sum(int module, const Routed& routed, const RunStacked& run,
                       const std::string& terms);
  int size() const { return ranks_ ? ranks_->size() : 1; }
  int rank() const { return ranks_ ? ranks_->rank() : 0; }

  /// For rows of tokens. Undefined if they do not travel.
  at::Tensor dispatch_and_combine(int module, const Routed& rows, const RunStacked& run,
                                  const std::string& terms) const;
  /// Runs this rank's experts on rows with one expert each, whose numbers are on the host.
  at::Tensor run_own(int module, const Routed& rows, const RunStacked& run) const;
  /// A view of some experts of a stacked parameter, whose gradient goes to their shards alone.
  at::Tensor slice_of(int parameter, Range experts) const;

  InstalledLayer layer_;
  std::weak_ptr<ShardedParams> params_;
  at::Device device_;
  /// Null for a group of one.
  std::shared_ptr<const Axis> ranks_;

  bool shares_samples_;
  std::vector<ExpertModule> modules_;
  bool in_lockstep_ = true;
  /// By module: the terms that it was last tried under, and whether it gave a weighted sum.
  std::map<int, std::pair<std::string, bool>> tried_;
};

}  // namespace aliquot
