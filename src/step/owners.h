#pragma once

#include "model/sharded_model.h"

namespace aliquot {

/// Which ranks give each parameter to an unfused optimizer, and the way between the shards and the
/// whole tensors there. In each shard group one rank *holds* the group's part of a parameter, or
/// every rank if the optimizer is not sharded. A holder is also an *owner*, unless tensor
/// parallelism splits the parameter: one of its parts' holders then owns it, and the others send
/// and receive their parts. For the training thread.
class Owners {
 public:
  /// Collective over the job if `is_needed`, which says that some optimizer is unfused.
  Owners(ShardedModel& model, bool is_needed);

  bool owns(int parameter) const;
  /// Whether this is the one owner in the step group that sends the parameter to other ranks.
  bool is_source(int parameter) const;
  bool is_split(int parameter) const { return splits_.contains(parameter); }

  /// Fills the owner's `flat` with the whole master weights or reduced gradient. The holders of a
  /// split parameter call it together.
  void read(StateKind what, int parameter, const at::Tensor& flat) const;
  /// Stores master weights, which `whole` has at the owner or else `everywhere`. The holders of a
  /// split parameter call it together.
  void write(int parameter, const at::Tensor& whole, bool everywhere) const;

 private:
  /// In job ranks.
  struct Holders {
    /// By tensor rank.
    std::vector<int> ranks;
    int owner = 0;
  };

  void read_part(StateKind what, int parameter, const at::Tensor& flat) const;
  /// Each waits for the other, so that no rank is sent more than it is ready for.
  void send_part(int parameter, int to, const at::Tensor& flat) const;
  at::Tensor receive_part(int parameter, int from) const;

  ShardedModel& model_;
  Shards& shards_ = model_.shards();
  /// By parameter, of this stage's split ones.
  std::map<int, Holders> splits_;
};

}  // namespace aliquot
