#pragma once

#include "memory/async_read.h"
#include "shard/replicas.h"

namespace aliquot {

/// All-reduces the gradients of parameters that several shard groups hold; see [Note: replicas].
/// The replicas stay equal bit for bit, because each is given the same gradient.
class ReplicaGradients {
 public:
  ReplicaGradients(Shards& shards, Replicas& replicas) : shards_(shards), replicas_(replicas) {}

  /// Collective, once each shard group has reduced its gradients. Sums them over pipeline ranks,
  /// and averages them over tensor ranks and HSDP shard groups, unless they have `changed` on no
  /// rank since the last time. If only other groups had a gradient for some parameter, all ranks of
  /// this shard group call `finish_reduction`, which must store its zeros. Leaves out the gradients
  /// that are spent, and any that are not in `only`.
  void combine(const Communicator& subgroup, bool changed, const std::string& call,
               const std::function<void()>& finish_reduction, const std::set<int>* only = nullptr);
  /// Ends the job if tensor-parallel ranks' gradients differed in the last `combine`. That checks
  /// it itself on a CPU, but does not wait for an accelerator: call this at the next sync point.
  void require_little_drift();

 private:
  Shards& shards_;
  Replicas& replicas_;
  std::optional<AsyncRead> drift_;
};

}  // namespace aliquot
