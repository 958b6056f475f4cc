// A replicated tensor must have the same bits on every tensor- or context-parallel rank. Any
// difference that matters reaches a sharded operator as an argument or a gradient, or a weight as
// its gradient. So those are hashed, and the ranks compare the hashes.
#pragma once

#include <mutex>

#include "comm/mesh.h"
#include "dispatch/layer.h"
#include "graph/digest.h"
#include "internals/backward.h"

namespace aliquot {

/// The hashes of one model's replicated tensors. Thread-safe.
class ReplicaCheck : public std::enable_shared_from_this<ReplicaCheck> {
 public:
  /// `dims` is the tensor axis, or the context axis.
  ReplicaCheck(std::shared_ptr<Mesh> mesh, Dims dims) : mesh_(std::move(mesh)), dims_(dims) {}

  const Axis& ranks() const { return (*mesh_)[dims_]; }
  /// What messages call them.
  std::string kind() const {
    return dims_ == Dims::kTensor ? "tensor-parallel" : "context-parallel";
  }

  /// Call for every operator that runs on replicated tensors. After a nondeterministic kernel on an
  /// accelerator the ranks may differ by rounding, so floating-point tensors are left out.
  static void note_kernel(const Call& call);

  /// Hashes the scalars and replicated tensors of a call that is to run on shards.
  void add_arguments(const Call& call);
  /// Hashes a replicated gradient inside a backward pass, which then ends with `compare`.
  void add_gradient(const at::Tensor& whole);

  /// Inside a backward pass, which then ends with `compare`.
  void compare_after_backward();
  /// Hashes tensors that must have the same bits, whatever kernels made them.
  void add_inputs(const std::vector<at::Tensor>& inputs);

  /// Collective. Throws on all ranks unless they have added the same since the last time. It waits
  /// for the device; or, while comparing is put off, does nothing.
  void compare();
  /// In place of `compare`.
  void discard();
  /// Puts comparing off until `resume`.
  void put_off() { put_off_ = true; }
  bool is_put_off() const { return put_off_; }
  /// Also starts to copy the hashes to the host; see AsyncRead.
  void resume();

 private:
  void add(const at::Tensor& whole);

  std::shared_ptr<Mesh> mesh_;
  Dims dims_;
  std::atomic<bool> put_off_ = false;
  std::mutex mutex_;
  /// `exact_` covers scalars, shapes and integer tensors, and `floats_` floating-point tensors.
  DigestSum exact_;
  DigestSum floats_;
  uint64_t exact_count_ = 0;
  uint64_t float_count_ = 0;
  BackwardEnd backward_end_;
  /// How many kernels that are not deterministic had run when the last backward pass ended.
  int64_t kernels_before_ = 0;
};

}  // namespace aliquot
