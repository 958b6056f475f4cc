#pragma once

#include <list>

#include "dispatch/layer.h"
#include "params/buffer_backup.h"
#include "params/gradients.h"
#include "params/weights.h"

namespace aliquot {
class TensorParallelGroup;

/// Ties a model's parameters to their shards. The engine owns it; tags, hooks and layers do not.
class ShardedParams {
 public:
  struct Traits {
    /// The model has an optimizer.
    bool trained = true;
    /// The weights' dtype differs from that of the inputs or buffers, so arguments may need casts.
    bool mixed = false;
    bool loss_scaled = false;
    bool fp16 = false;
  };

  /// Collective. Starts every rank from rank 0's weights, and frees the parameters' own memory.
  /// `loaded` marks the parameters that are in the shards already; it is empty if no file was read.
  static std::shared_ptr<ShardedParams> create(const std::shared_ptr<Shards>& shards,
                                               const std::vector<at::Tensor>& parameters,
                                               Traits traits, const std::vector<bool>& loaded);
  /// The parameters of all prepared models that are alive in this process.
  static std::vector<std::shared_ptr<ShardedParams>> all();

  ShardedParams(std::shared_ptr<Shards> shards, const std::vector<at::Tensor>& parameters,
                Traits traits);
  ~ShardedParams();

  const Traits& traits() const { return traits_; }
  Shards& shards() { return *shards_; }
  at::Device device() { return shards_->store().device(); }
  Weights& weights() { return weights_; }
  Gradients& gradients() { return gradients_; }
  BufferBackup& buffer_backup() { return buffer_backup_; }

  /// Collective, outside any operator, and before there is a gradient or a moment. Moves the
  /// weights and their low bits a bucket at a time, and frees the buffers that are then not needed.
  /// Each location must be the device or a tier that the store has.
  void relocate(Locations locations) { weights_.residency().relocate(locations); }

  /// Call before a write: keeps a loop that edits every weight from all-gathering the model.
  void limit_write_buffers(int parameter);
  void allow_merging_early(bool allowed) { merge_early_ = allowed; }

  /// Set while the model is prepared, if it is tensor-parallel.
  std::weak_ptr<TensorParallelGroup> tp_group;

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
