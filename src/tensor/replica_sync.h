// Tensor-parallel ranks compute one pass together, so they need the same data and RNG state.
#pragma once

#include <deque>

#include "comm/mesh.h"
#include "tensor/replica_check.h"

namespace aliquot {

/// Synchronises one model's tensor- or context-parallel ranks at the start of each pass. A pass
/// begins at the first matmul, norm or embedding after a backward pass, and whenever that one runs
/// again.
class ReplicaSync {
 public:
  explicit ReplicaSync(ReplicaCheck& replicas) : group_(replicas.ranks()), replicas_(replicas) {}

  /// Call before `call`, which uses `parameter`. Collective if that begins a pass: all ranks get
  /// the first one's RNG state, and all throw if their inputs differ, or their last pass did.
  /// `inputs` stand for those of the call that cannot be hashed.
  void before(const Call& call, int parameter, std::vector<at::Tensor> inputs = {});
  void note_backward() { due_ = true; }

 private:
  void begin_pass(const std::vector<at::Tensor>& inputs, at::Device device);
  void repeat_replacement(at::Device device) const;

  const Axis& group_;
  ReplicaCheck& replicas_;
  std::atomic<bool> due_ = true;
  const c10::OperatorName* first_operator_ = nullptr;
  int first_parameter_ = -1;
  /// The latest RNG states that were replaced, each with rank 0's, for recomputation to repeat.
  std::deque<std::pair<std::string, std::string>> replacements_;
};

}  // namespace aliquot
