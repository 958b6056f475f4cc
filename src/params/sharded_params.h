#pragma once

#include <list>

#include "dispatch/layer.h"
#include "init/tape.h"
#include "params/buffer_backup.h"
#include "params/gradients.h"
#include "params/weights.h"

namespace aliquot {
class GradientAccess;
class TensorParallelGroup;

/// Ties one model's Parameter objects to `shards`, which holds this rank's share of their bytes.
/// While it lives, a parameter is unsharded for each operator that uses it (`weights`), and its
/// gradient is taken from autograd to be reduce-scattered (`gradients`).
///
/// The runtime owns it. A parameter's storage leads back here by a weak pointer, in its `Tag`.
class ShardedParams {
 public:
  /// Decides which layers the model needs in the dispatch stack.
  struct Traits {
    /// The model has an optimizer.
    bool trained = true;
    /// Some weight is 16-bit or was cast by `prepare`, so an operator may be given several dtypes.
    bool mixed = false;
    /// The model is trained in fp16, so backward passes multiply their seeds by a loss scale.
    bool loss_scaled = false;
    /// The model computes in fp16, so operators that would overflow run in fp32.
    bool fp16 = false;
  };

  /// Where the first weights come from.
  struct Start {
    /// By parameter: whether the shards have it already.
    std::vector<bool> written;
    Tape::Fidelity fidelity = Tape::Fidelity::kExact;
    /// Frozen fp32 parameters that are to compute as trained ones of the same values do.
    std::set<int> as_trained = {};
  };

  /// Collective over the job. Writes rank 0's weights to the shards, and frees the parameters' own
  /// memory.
  static std::shared_ptr<ShardedParams> create(const std::shared_ptr<Shards>& shards,
                                               const std::vector<at::Tensor>& parameters,
                                               Traits traits, const Start& start);
  /// The parameters of all prepared models that are alive in this process. Thread-safe.
  static std::vector<std::shared_ptr<ShardedParams>> all();

  /// For `create` alone.
  ShardedParams(std::shared_ptr<Shards> shards, const std::vector<at::Tensor>& parameters,
                Traits traits);
  ~ShardedParams();

  const Traits& traits() const { return traits_; }
  Shards& shards() { return *shards_; }
  at::Device device() { return shards_->store().device(); }
  Weights& weights() { return weights_; }
  Gradients& gradients() { return gradients_; }
  BufferBackup& buffer_backup() { return buffer_backup_; }

  /// Collective. Moves the weights to or from offload; `Residency::relocate` says when it may.
  void relocate(Locations locations) { weights_.residency().relocate(locations); }

  /// Call before an in-place write to `parameter`. A written weight has a full private copy until
  /// the next sync point, so a loop over all weights would come to hold the whole model. Past a
  /// limit, this waits for the other ranks and merges the copies into the shards.
  void limit_write_buffers(int parameter);
  /// Whether `limit_write_buffers` may merge. It must not during a dry run or an unfused step.
  void allow_merging_early(bool allowed) { merge_early_ = allowed; }

  /// The ranks that the weights are also sharded across by tensor parallelism; empty without that.
  std::weak_ptr<TensorParallelGroup> tp_group;
  /// What operators on `.grad` go through; empty if the model has no optimizer.
  std::weak_ptr<GradientAccess> gradient_access;

 private:
  std::shared_ptr<Shards> shards_;
  Traits traits_;
  std::list<InstalledLayer> layers_;
  Weights weights_;
  Gradients gradients_;
  BufferBackup buffer_backup_;
  bool merge_early_ = true;
};

}  // namespace aliquot
