// [Note: replicas]
// Several shard groups hold a *replica* of a parameter if it is tied across pipeline stages, if
// tensor parallelism does not shard it, or under HSDP. Groups may differ in size, so their shards
// need not line up; but each element has one owner in every group. Replicas that step together
// all-reduce their gradients. Under local SGD, those of a replicate group average their weights.
//
// With compress="gradients", a sum between HSDP shard groups sends 8 bits wherever it crosses
// hosts. A rank that quantizes goes on with the dequantized values, so that all replicas get the
// same bits, and adds the error to what it sends next time.
#pragma once

#include "shard/shards.h"

namespace aliquot {

/// All-reduces over the owners of each element of the replicated parameters. CPUs do so by P2P.
/// Accelerators launch their sends and receives directly, or an all-reduce where more than two
/// owners make up the replicate axis.
class Replicas {
 public:
  /// Elements of one parameter that have the same owners, as this rank holds them.
  struct Run : ShardStore::Piece {
    int parameter = 0;
    /// Where this rank keeps their quantization error; undefined unless it quantizes them.
    at::Tensor residual = {};
  };

  /// What a `sum` adds up, and where the result goes.
  struct Terms {
    /// "gradients", say, for errors.
    const char* what;
    /// Whether it is local SGD's sum, over the replicate group, and not one within a step.
    bool averages = false;
    /// Must give the same in all groups.
    std::function<bool(int parameter)> wanted;
    std::function<void(const Run&, const at::Tensor& term)> read;
    /// All owners are given the same addends.
    std::function<void(const Run&, const std::vector<Addend>&)> write;
    /// If set, at least one owner is shown all owners' terms, in the order of
    /// LocalShard::step_leaders. Those that were quantized are undefined.
    std::function<void(const std::vector<int>& ranks, const std::vector<at::Tensor>&)> inspect =
        nullptr;
    /// Set for gradients, which may be quantized: what a gradient of 1 is in a parameter's terms,
    /// or nothing if they must stay exact. It must give the same in all groups.
    std::function<std::optional<double>(int parameter)> gradient_scale = nullptr;
  };

  /// `layout_of` gives the layout of the shard group that has that leader.
  Replicas(Shards& shards, const std::function<Layout(int leader)>& layout_of);

  /// Whether any parameter has several replicas that step together, on this rank or another.
  bool any() const { return any_; }
  /// This shard group's weight in a mean over its replicate group.
  double share() const;

  /// The most that a `sum` holds, with the quantization errors. It is 0 without HSDP or local SGD.
  int64_t peak_bytes() const;

  /// Collective among the ranks that hold replicas.
  void sum(const Terms& terms);
  void clear_residuals(const std::set<int>& parameters);

 private:
  /// Runs that the same ranks own. All ranks order batches alike, by their first runs.
  struct Batch {
    std::string key;
    std::vector<int> ranks;
    /// More than two owners send their terms to this one of them, who sends back the sum. Else -1.
    int root = -1;
    bool averages = false;
    bool compressible = false;
    /// Whether it is one all-reduce along the replicate axis.
    bool native = false;
    std::vector<Run> runs = {};
    int64_t size = 0;
  };
  /// A batch that is on its way.
  struct InFlight {
    const Batch& batch;
    const Terms& terms;
    std::vector<Run> runs;
    /// Whether its gradients cross hosts in 8 bits this time.
    bool compressed = false;
    at::Tensor own = {};
    /// What `Terms::write` is to be given, for all runs end to end.
    std::vector<Addend> addends = {};
    Ledger::Entry counted = {};
    /// On an accelerator, by sender: what has been received and not yet taken.
    std::map<int, at::Tensor> received = {};
  };

  void add_batches(bool averages, const std::function<Layout(int leader)>& layout_of);
  /// 16-bit parameters' terms travel in fp32, but for HSDP's gradients that an owner adds up.
  at::ScalarType type_of(const Batch& batch) const;
  /// What a batch in flight holds on this rank, with the terms that it receives.
  int64_t bytes_of(const Batch& batch) const;
  bool is_compressible(int parameter, const std::vector<int>& ranks) const;
  /// Whether the term of `rank` crosses hosts on its way to being summed, in a compressible batch.
  bool rounds_term_of(const Batch& batch, int rank) const;
  /// How many batches each phase of a sum runs ahead of the next.
  int64_t phase_lead() const;
  void allocate_residuals();
  bool is_replicate_axis(std::vector<int> ranks) const;
  static int64_t quantized_bytes(const InFlight& in_flight);
  /// Gives `own` in 8 bits, and rounds it in place to what the receivers will make of those.
  static at::Tensor quantize_own(const InFlight& in_flight);
  void send(InFlight& in_flight);
  void collect(InFlight& in_flight);
  void finish(InFlight in_flight);
  /// Sends `tensor` to the ranks `to`, and readies a `receive` from each of `from`, which says
  /// whether that will be quantized.
  void exchange(InFlight& in_flight, const at::Tensor& tensor, const std::vector<int>& to,
                const std::map<int, bool>& from);
  at::Tensor receive(InFlight& in_flight, int from, bool quantized);

  Shards& shards_;
  const Grid& grid_ = shards_.mesh().grid();
  P2P& p2p_ = shards_.mesh().p2p();
  const int me_ = shards_.mesh().world().rank();
  bool any_ = false;
  std::vector<Batch> batches_;
  Buffer residuals_;
};

}  // namespace aliquot
