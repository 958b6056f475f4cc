#pragma once

#include "checkpoint/history.h"
#include "checkpoint/saving.h"
#include "model/state.h"
#include "state_dict/full_view.h"

namespace aliquot {

/// The order in which the shards keep a parameter's elements.
inline Shape shard_order(const ShardedModel& model, int parameter) {
  return memory_order(model.weights().local_meta(parameter));
}

/// This rank's torch generators, by their keys in a checkpoint.
std::vector<std::pair<std::string, at::Generator>> keyed_generators(const ShardedModel& model);

/// Saves one model's checkpoints, one at a time, and loads them. For the training thread. The
/// public members are collective over the job, and throw on all ranks.
class Checkpointer {
 public:
  struct Settings {
    /// The ZeRO stage, which the manifest records.
    int stage = 0;
    std::string precision;
    /// An activation manager meters the process's memory, so a checkpoint must not add to it.
    bool metered = false;
  };

  Checkpointer(ShardedModel& model, ShardedOptimizer& optimizer, StepPolicy& policy, FullView& view,
               Settings settings)
      : model_(model),
        optimizer_(optimizer),
        policy_(policy),
        view_(view),
        settings_(std::move(settings)) {}

  /// Gives the new checkpoint's folder. If it throws, training may go on.
  Path save(const Path& folder, const TrainingState& state, const SaveOptions& options);
  /// Returns once a background save is on the disk, or throws why it is not.
  void wait_for_save();
  /// Goes on with the lineage and the folders of the same model's earlier checkpointer.
  void take_over(Checkpointer& earlier) { history_ = std::move(earlier.history_); }
  /// Restores what the engine holds, and the buffers, and gives the rest. Of `state` it reads the
  /// entries and the optimizers' specs; with no optimizers it restores the model alone.
  std::optional<TrainingState> load(const Path& folder, const TrainingState& state,
                                    bool missing_ok);

 private:
  Shards& shards() const { return model_.shards(); }
  /// Parameters first, by their index, those that `named` lacks included.
  std::vector<StateEntry> state_entries(const NamedTensors& named) const;
  Manifest describe(const TrainingState& state, const std::vector<StateEntry>& entries) const;

  Contents collect(const TrainingState& state, const std::vector<StateEntry>& entries,
                   const Manifest::Base& base);
  /// Collective. Adds the gradients that have been accumulated and not yet stepped.
  void collect_gradients(const TrainingState& state, const std::vector<StateEntry>& entries,
                         Contents& contents);
  /// Collective. Waits for `saving_`, and gives the reason if it failed.
  std::optional<std::string> end_saving(const std::string& call);

  ShardedModel& model_;
  ShardedOptimizer& optimizer_;
  StepPolicy& policy_;
  FullView& view_;
  Settings settings_;
  SaveHistory history_;
  std::unique_ptr<Saving> saving_;
};

}  // namespace aliquot
