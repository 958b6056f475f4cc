#pragma once

#include "aliquot/stats.h"
#include "checkpoint/manifest.h"
#include "model/sharded_model.h"
#include "optim/fused.h"
#include "optim/loss_scale.h"
#include "optim/norm.h"

namespace aliquot {

/// Unscales and clips each step's gradients, or skips the step, as torch's GradScaler and
/// clip_grad_norm_ do together. It counts the steps, and all ranks that step together have the same
/// counts and loss scale. For the training thread.
class GradientClipper final : public SyncListener {
 public:
  struct Settings {
    std::optional<double> max_norm;
    int64_t optimizers = 0;
    /// Every rank's device can take the norm and skip the update without the host.
    bool all_have_kernels = false;
  };

  GradientClipper(ShardedModel& model, FusedOptimizer& fused, Settings settings);

  const Settings& settings() const { return settings_; }
  /// From now on a gradient that is not finite is an error, which blames `option`.
  void forbid_skips(std::string option) { forbids_skips_ = std::move(option); }
  /// The coming step has lost its gradients, as `rank` ran out of memory.
  void skip_next_step(int rank) { out_of_memory_ = rank; }

  /// Collective, once the gradients are reduced. Gives false if the step must be skipped. Where it
  /// can, it gives true at once and leaves the decision to the device; see `device_factor`.
  bool clip(const Communicator& ranks, const OptimizerSpec& optimizer, const SyncReport& report);
  /// The clip factor on the device, or NaN to skip the step. Undefined unless a norm is pending.
  at::Tensor device_factor() const { return pending_ ? pending_->norm->factor() : at::Tensor(); }
  /// Waits for an asynchronous norm, if one is pending, and counts its step.
  void wait_for_norm();
  /// Counts a step, which was skipped if the norm is not finite. If `logs`, says why.
  void count_step(const GradientNorm& norm, double clip_factor, bool logs);
  /// Counts a step that was skipped as `rank` ran out of memory.
  void count_out_of_memory(int rank, bool logs);

  /// After a gradient that is not finite. No zero_grad() reaches a parameter without an optimizer,
  /// so its gradient would spoil every later step.
  void clear_unoptimized_gradients();

  void on_arrival() override { wait_for_norm(); }
  void after_sync() override { raise_fault(); }
  /// Throws, once, if training cannot go on. It is put off until all ranks can throw together.
  void raise_fault();

  /// Collective over the job, with no reduction under way. All ranks take the lowest loss scale.
  void share_loss_scale(const std::string& call);
  /// The steps, taken or skipped, of all the optimizers together.
  int64_t optimizer_steps() const { return stats_.steps + shared_.uses + (pending_ ? 1 : 0); }
  /// Only the counts, the norms and the loss scale are filled in.
  Stats stats() const;
  Manifest::Progress progress() const;
  void resume(const Manifest& manifest);

 private:
  struct PendingNorm {
    std::shared_ptr<AsyncNorm> norm;
    std::vector<bool> stepped_before;
  };
  /// Several optimizers that step on the same gradients share one norm, clip and skip.
  struct SharedResult {
    bool takes_step = true;
    /// Those that have used the result, each by its first parameter. Empty before the first step.
    std::set<TensorId> optimizers = {};
    /// The optimizer steps that have not been counted, as they shared another's result.
    int64_t uses = 0;
  };

  bool clip_new_gradients(const Communicator& ranks, const OptimizerSpec& optimizer,
                          const SyncReport& report);
  /// Collective.
  bool may_clip_on_device(const Communicator& ranks, const OptimizerSpec& optimizer) const;
  void count_skip(const std::string& cause, const std::string& remedy, bool logs);

  ShardedModel& model_;
  FusedOptimizer& fused_;
  const Settings settings_;
  std::optional<std::string> forbids_skips_;
  LossScale loss_scale_;
  Stats stats_;
  int64_t skipped_in_a_row_ = 0;
  std::optional<int> out_of_memory_;
  std::optional<PendingNorm> pending_;
  SharedResult shared_;
  std::optional<std::string> fault_;
  bool warned_of_saturation_ = false;
};

}  // namespace aliquot
