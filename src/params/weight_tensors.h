// The tensors of one parameter:
// - The *user* tensor is the Parameter object that the model and the optimizer hold.
// - The *local* tensor is the one that this rank's data-parallel group shards. It is the user
//   tensor, unless the parameter is *non-local*: on another pipeline stage, or sharded by tensor
//   parallelism. The user tensor then keeps its whole shape and has no data.
// - A *meta* tensor has no data, and records the dtype, sizes and strides that one of the two had
//   when the model was prepared, whatever the program does to the parameter later.
#pragma once

#include "shard/shards.h"

namespace aliquot {

/// The meta tensor of `parameter` once it is prepared in `type`. Dense strides stay, so a
/// channels-last model remains one.
at::Tensor prepared_meta(const at::Tensor& parameter, at::ScalarType type);

/// The tensors of a model's parameters, by index in the layout. Constant, so thread-safe.
class WeightTensors {
 public:
  WeightTensors(Shards& shards, const std::vector<at::Tensor>& parameters);

  Shards& shards() const { return shards_; }
  int count() const { return static_cast<int>(entries_.size()); }
  const std::string& name(int parameter) const { return placed(parameter).name; }
  bool is_non_local(int parameter) const { return !shards_.local_shard(parameter).is_whole(); }
  /// Whether the local tensor has no elements.
  bool is_empty(int parameter) const { return local_meta(parameter).numel() == 0; }
  /// Whether the program has given a parameter of a model that is not split another shape, by
  /// `parameter.data = ...`. It is an ordinary tensor then, until the model is sharded again.
  bool is_reshaped(int parameter) const {
    return user_tensor(parameter).sizes() != user_meta(parameter).sizes() &&
           !shards_.mesh().splits_model();
  }
  /// Whether the shards keep low bits for the local tensor.
  bool has_master(int parameter) const {
    return !is_empty(parameter) &&
           shards_.store().has(StateKind::kWeightsLowBits, placed(parameter).unit);
  }

  /// The local tensor, which is the user's unless the parameter `is_non_local`.
  const at::Tensor& tensor(int parameter) const { return entries_[parameter].local; }
  const at::Tensor& local_meta(int parameter) const { return entries_[parameter].local_meta; }
  const at::Tensor& user_tensor(int parameter) const { return entries_[parameter].user; }
  const at::Tensor& user_meta(int parameter) const { return entries_[parameter].user_meta; }

  /// The elements of a tensor of the local shape, in the order in which the shards keep them.
  at::Tensor flatten(int parameter, const at::Tensor& shaped) const;
  at::Tensor unflatten(int parameter, const at::Tensor& flat) const {
    return flat.as_strided(local_meta(parameter).sizes(), local_meta(parameter).strides());
  }
  /// The local elements, flat, of a tensor of the user shape. This stage must hold the parameter.
  at::Tensor local_elements(int parameter, const at::Tensor& whole) const {
    return flatten(parameter, shards_.local_shard(parameter).take(whole));
  }
  /// The local tensor's value in the shards, flat. May wait for other ranks' worker threads.
  at::Tensor read_shards(int parameter) const {
    return shards_.read(StateKind::kWeights, placed(parameter).unit, placed(parameter).range);
  }
  /// Makes a graph that saved the parameter refuse to run backward, as an in-place write does.
  void bump_version(int parameter) const;

 private:
  struct Entry {
    at::Tensor user, user_meta, local, local_meta;
  };

  const Layout::Parameter& placed(int index) const { return shards_.layout().parameters()[index]; }

  Shards& shards_;
  std::vector<Entry> entries_;
};

/// `shaped` with the strides of `meta`; a copy only if its own differ.
at::Tensor with_strides_of(const at::Tensor& meta, const at::Tensor& shaped);

}  // namespace aliquot
