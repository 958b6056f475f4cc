// Aliquot for C++: trains any torch::nn::Module with its state divided among ranks.
//
//   aliquot::Engine engine = aliquot::prepare(*model, optimizer, {.precision = "bf16"});
//   for (auto& batch : loader) {
//     loss_of(batch).backward();
//     engine.step();
//     engine.zero_grad();
//   }
//
// Start the program with `torchrun --no-python`, srun or mpirun, or alone as one rank. A call
// marked collective must be made by all ranks, in the same order; if it is not, all throw
// aliquot::Error.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/adamw.h>

#include <csignal>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "aliquot/error.h"
#include "aliquot/experts.h"
#include "aliquot/loss.h"
#include "aliquot/options.h"
#include "aliquot/plan.h"
#include "aliquot/stats.h"

namespace aliquot {

/// LAMB, with an exact trust ratio for each tensor. It reads lr, betas, eps and weight_decay from
/// AdamW's options, and steps only through an Engine.
class Lamb : public torch::optim::AdamW {
 public:
  using AdamW::AdamW;
  torch::Tensor step(LossClosure closure = nullptr) override;
};

/// While it lives, parameters that this thread makes give up their memory as they are initialised,
/// and get their values in `prepare`.
class EmptyWeights {
 public:
  EmptyWeights();
  EmptyWeights(const EmptyWeights&) = delete;
  EmptyWeights& operator=(const EmptyWeights&) = delete;
  ~EmptyWeights();
};

/// The user's part of a checkpoint: None, bools, numbers, strings, tensors, and lists, tuples and
/// dicts of them.
using Extra = std::map<std::string, c10::IValue>;

/// The loss of the largest micro-batch, which `Options::memory` and `Options::pipeline` run to see
/// the model.
using Example = std::function<Loss()>;

/// Gives a tiled tensor ordinary memory, whatever the budget, and returns it. Code that takes a
/// pointer needs that, as `torch::save` and `accessor` do. Other tensors stay as they are.
torch::Tensor untile(const torch::Tensor& tensor);

/// A prepared model. Copies are handles on the same one, and the model's weights last only as long
/// as some handle does. The model and the optimizer must outlive them all.
class Engine {
 public:
  /// Collective. In place of the optimizer's own step, whose current options it reads.
  void step();
  void zero_grad();

  /// Collective. One whole step; gives the mean loss over all ranks. `loss_fn(micro_batch)` returns
  /// a mean, or `Loss(sum, count)`.
  template <class LossFn, class MicroBatches>
  double train_step(const LossFn& loss_fn, const MicroBatches& micro_batches) {
    return run_batches(true, list_batches(loss_fn, micro_batches));
  }

  /// Collective. Like `train_step`, with forward passes alone and no gradients.
  template <class LossFn, class MicroBatches>
  double eval_step(const LossFn& loss_fn, const MicroBatches& micro_batches) {
    return run_batches(false, list_batches(loss_fn, micro_batches));
  }

  /// Collective. Adds a checkpoint to `folder`, and gives its path. If it throws, the earlier ones
  /// are whole and training may go on.
  std::filesystem::path save(const std::filesystem::path& folder, const Extra& extra = {},
                             const SaveOptions& options = {});
  /// Collective, and cheap enough for every step. From the first call on, `signals` do nothing but
  /// ask for a checkpoint. If one has reached any rank, all save, and are given the path.
  std::optional<std::filesystem::path> save_if_preempted(const std::filesystem::path& folder,
                                                         const Extra& extra = {},
                                                         std::optional<int64_t> keep = std::nullopt,
                                                         const std::vector<int>& signals = {
                                                             SIGTERM, SIGUSR1});
  /// Collective. Returns once a background save is on the disk, or throws why it is not.
  void wait_for_save();
  /// Collective. Resumes from the newest checkpoint in `folder`, and gives its `extra`; nothing
  /// only under `missing_ok`. A checkpoint that is refused changes nothing.
  std::optional<Extra> load(const std::filesystem::path& folder, const LoadOptions& options = {});

  /// Collective. The parameters and buffers: whole, in master precision, on the CPU.
  torch::OrderedDict<std::string, torch::Tensor> full_state_dict();
  /// Collective. The norm of the gradients made so far, before clipping.
  double grad_norm();
  /// Collective. Undefined if no rank has a gradient for that parameter.
  torch::Tensor full_grad(const std::string& name);

  /// Runs `body` with whole weights, for code that reads their memory. Writes are kept.
  void gathered(const std::function<void()>& body);

  /// Collective. Runs `body`, has rank 0 write what all ranks did in it, and gives each one's peak.
  std::vector<Peak> record(const std::function<void()>& body, const ReportFiles& files = {});

  RankLayout layout() const;
  Stats stats() const;

 private:
  struct State;
  Engine(torch::nn::Module& model, torch::optim::Optimizer* optimizer, const Options& options,
         const Example& example);

  struct Batches {
    size_t count;
    std::function<Loss(size_t)> loss_of;
    std::vector<torch::Tensor> tensors = {};
  };

  template <class LossFn, class MicroBatches>
  static Batches list_batches(const LossFn& loss_fn, const MicroBatches& micro_batches) {
    Batches batches{std::size(micro_batches),
                    [&](size_t i) -> Loss { return loss_fn(micro_batches[i]); }};
    if constexpr (std::is_convertible_v<decltype(micro_batches[0]), const torch::Tensor&>) {
      batches.tensors.assign(std::begin(micro_batches), std::end(micro_batches));
    }
    return batches;
  }

  double run_batches(bool training, const Batches& batches);
  /// Finishes the passes that an asynchronous schedule has in flight.
  void drain(const std::string& call);

  friend Engine prepare(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                        const Options& options, const Example& example);
  friend Engine prepare(torch::nn::Module& model, const Options& options, const Example& example);

  std::shared_ptr<State> state_;
};

/// Collective. Joins the job, starts every rank from rank 0's weights, and divides the model's
/// state.
[[nodiscard]] Engine prepare(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                             const Options& options = {}, const Example& example = nullptr);
/// Collective. Prepares a model that is not trained.
[[nodiscard]] Engine prepare(torch::nn::Module& model, const Options& options = {},
                             const Example& example = nullptr);

}  // namespace aliquot
