#pragma once

#include "comm/background.h"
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
  /// An optional sync point of the job, for backward. Gives the parameters that all ranks have
  /// among their `own`, or nothing if some rank is elsewhere.
  std::optional<std::set<int>> find_common(const std::set<int>& own, const std::string& call) const;
  /// Collective over the job, for HSDP in backward. Starts to average the gradients that have been
  /// sent for `parameters`, which are not offloaded. `combine` then leaves out those that have not
  /// grown since; it averages the others again, which changes nothing in what all groups share.
  void start_early(const std::set<int>& parameters, const std::string& call);
  /// Ends the job if tensor-parallel ranks' gradients differed in the last `combine`. That checks
  /// it itself on a CPU, but does not wait for an accelerator: call this at the next sync point.
  void require_little_drift();

 private:
  /// How a parameter's gradient is stored, in one group or, once combined, in all.
  struct Stored {
    int parameter = 0;
    bool wide = false;
    int sparse_dims = 0;
    double factor = 0;
    Reducer::Early early = Reducer::Early::kNo;

    auto fields() { return std::tie(parameter, wide, sparse_dims, factor, early); }
  };
  using Totals = std::map<int, Stored>;

  /// Gives those of this rank's parameters whose gradients are to be all-reduced.
  Totals agree_on_totals(const Communicator& subgroup, bool changed, const std::string& call,
                         const std::set<int>* only) const;
  /// Tells the Reducer of the totals, and gives the all-reduce that writes their elements.
  Replicas::Terms take_over(const Totals& totals);

  Shards& shards_;
  Replicas& replicas_;
  std::optional<AsyncRead> drift_;
  Background background_{shards_.mesh().world(), shards_.store().device()};
};

}  // namespace aliquot
