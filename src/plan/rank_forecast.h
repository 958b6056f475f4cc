#pragma once

#include "config/config.h"
#include "plan/bytes_moved.h"
#include "plan/stages.h"
#include "plan/tiled_pass.h"
#include "shard/local_shard.h"
#include "solver/memory.h"
#include "solver/simulator.h"

namespace aliquot {

/// A model on the axes of a cluster: all of a layout that does not depend
/// on the ZeRO stage, the offloading or the activation policy.
struct Parallelism {
  /// What a rank needs on its device beside a forecast's peak.
  int64_t overhead_bytes() const;

  const ModelTrace& model;
  const Hardware& hardware;
  /// The parameters, in the formats that `classic` counts them in.
  const std::vector<ParameterSpec>& specs;
  Hosts hosts;
  Schedule schedule;
  PipelineShape shape = {};
  Arrangement arrangement = {};
  TensorShares shares = {};
  std::vector<StageWork> stages = {};
  int64_t micro_batches = 0;
  /// Null unless large tensors are tiled. `model` is then its model.
  const TiledPass* tiles = nullptr;
};

/// What a reference model is prepared with, beside a model that has `options`: those that say where
/// weights lie and how they compute.
Options reference_options(const Options& options);

/// Predicts the memory, traffic and time of one pipeline rank, from its first data-parallel rank.
class RankForecaster {
 public:
  /// One micro-batch at one of the rank's stages.
  struct Pass {
    int stage = 0;
    /// Including the time that the rank waits for transfers.
    PassTimes seconds = {};
    /// The time of the transfers of the forward pass, and of the whole backward pass.
    std::array<double, 2> moving = {};
    /// The part of `moving` that does not overlap with compute.
    std::array<double, 2> waiting = {};
    double recomputing = 0;
  };

  struct Cost {
    /// What the rank holds throughout the step, besides activations.
    Footprint lasting = {};
    /// Owned by the RankForecaster.
    const RankPass* pass = nullptr;
    /// The activation memory of a single pass. Owned by the RankForecaster.
    const Simulator::Outcome* outcome = nullptr;
    Peak peak = {};
    int64_t host_bytes = 0;
    int64_t disk_bytes = 0;
    /// The most that stored tiles take in memory, and what a pass moves of them.
    int64_t cached_tiles = 0;
    BytesMoved paging = {};
    /// What a forward pass moves of a reference's weights.
    BytesMoved of_reference = {};

    std::vector<Pass> passes = {};
    /// The collectives that follow the last pass.
    double closing_seconds = 0;
    double update_seconds = 0;
    /// In a whole step.
    BytesMoved moved = {};
  };

  /// `parallelism` must outlive the forecaster.
  RankForecaster(const Parallelism& parallelism, int pipeline_rank);

  int rank() const { return rank_; }
  /// The rank's weights, gradients and optimizer state, with a reference's weights.
  int64_t state_bytes(const Policy& policy) const;
  Cost cost(const Config& config);

 private:
  /// Whole units. Each of their buckets takes a collective.
  struct Volume {
    double bytes = 0;
    double buckets = 0;

    void add(const Layout::Unit& unit) {
      bytes += static_cast<double>(unit.bytes());
      buckets += static_cast<double>(unit.buckets.size());
    }
  };
  /// The weights that a forward pass all-gathers, and that its backward pass does.
  using Fetched = std::array<Volume, 2>;

  /// A reference model's shards, which are laid out and moved apart from the trained model's.
  struct Reference {
    Layout layout;
    /// The weights that its forward pass all-gathers.
    Volume fetched = {};
  };

  Interconnect interconnect() const;
  std::optional<Reference> shard_reference() const;
  /// Adds what the reference holds to `cost`, and gives what each of its passes moves.
  BytesMoved add_reference(Cost& cost, const Config& config) const;
  Policy policy_of(const Config& config) const;
  const RankPass& pass(bool recomputing);
  const Simulator::Outcome& outcome(const Config& config);
  const Fetched& fetched(const Config& config);
  RankSetting setting(const Layout& layout, const Policy& policy) const;
  /// Gives what tiles add to the `peak` of all else.
  int64_t add_tiles(Cost& cost, int64_t peak) const;
  StepPrediction add_memory(Cost& cost, const Config& config, const Policy& policy);

  /// What the mean data-parallel rank sends in a reduce-scatter or all-gather of `bytes`.
  BytesMoved among_data_ranks(double bytes) const;
  /// What the all-gathers of `volume` move.
  BytesMoved gathering(Volume volume) const;
  /// What the reduce-scatters of all gradients move.
  BytesMoved reducing() const;
  /// What goes between the ranks that shard one home's experts, for `bytes` of all experts.
  BytesMoved among_homes(double bytes) const;
  /// The all-to-alls of one pass's tokens, one way.
  BytesMoved dispatching(const StageWork& work) const;
  /// What a pass moves to use these weights, beside reading them from a tier.
  BytesMoved fetching(Volume weights, const Policy& policy) const;
  /// What the mean rank sends for a point-to-point message to another pipeline rank.
  BytesMoved to_pipeline_rank(double bytes, int pipeline_rank) const;

  const Parallelism& parallelism_;
  const ModelTrace& model_ = parallelism_.model;
  const Hardware& hardware_ = parallelism_.hardware;
  const Grid& grid_ = parallelism_.arrangement.grid;
  const bool on_cpu_ = hardware_.device.is_cpu();
  const int64_t micro_batches_ = parallelism_.micro_batches;
  const int pipeline_rank_;
  const int rank_;
  const Hosts hosts_;
  const Layout layout_;
  const std::optional<Reference> reference_ = shard_reference();
  std::vector<const StageWork*> stages_;
  /// The unsharded bytes of all units.
  double weight_bytes_ = 0;
  /// Those of experts, which no other figure here includes: all, and the trainable ones.
  double expert_bytes_ = 0;
  double trained_expert_bytes_ = 0;
  /// The trainable units, and their bytes in fp32 at least.
  Volume trainable_;
  double wide_gradient_bytes_ = 0;
  /// The all-reduce of gradients of parameters that several stages or tensor-parallel ranks hold.
  BytesMoved replica_sums_;
  /// Caches, by the parts of the activation policy that each depends on.
  std::map<bool, RankPass> passes_;
  std::map<bool, Fetched> fetched_;
  std::map<std::pair<bool, bool>, Simulator::Outcome> outcomes_;
};

}  // namespace aliquot
