#pragma once

#include "plan/load.h"
#include "plan/stages.h"
#include "shard/portion.h"
#include "solver/memory.h"
#include "solver/simulator.h"

namespace aliquot {

/// A model on the three axes of a cluster: all that does not depend on the stage, the offloading or
/// the activations.
struct Division {
  const Sketch& sketch;
  const Hardware& hardware;
  /// As they are counted.
  const std::vector<ParameterSpec>& specs;
  Hosts hosts;
  Arrangement arrangement;
  Shares shares;
  std::vector<StageWork> stages;
  Schedule schedule;
  PipelineShape shape;
  int64_t micro_batches;
};

/// The first rank at one position of the pipeline, which stands for all that are there.
class Position {
 public:
  /// Of one micro-batch at one of its stages.
  struct Pass {
    int stage = 0;
    /// With all that holds the rank up.
    PassTimes seconds = {};
    /// Of the forward pass and of the whole backward pass: the time of its transfers, and how much
    /// of that the rank waits for.
    std::array<double, 2> moving = {};
    std::array<double, 2> waiting = {};
    double recomputing = 0;
  };

  struct Cost {
    /// Beside a pass's tensors.
    Footprint lasting = {};
    /// These two last as long as the position. The outcome is of a single pass.
    const RankPass* pass = nullptr;
    const Simulator::Outcome* outcome = nullptr;
    Peak peak = {};
    int64_t host_bytes = 0;
    int64_t disk_bytes = 0;

    std::vector<Pass> passes = {};
    /// What follows the last pass.
    double closing_seconds = 0;
    double update_seconds = 0;
    /// Of a step.
    Load load = {};
  };

  /// `division` must outlive it.
  Position(const Division& division, int position);

  int rank() const { return rank_; }
  int64_t state_bytes(int stage) const;
  Cost cost(const Options& options);

 private:
  /// Where weights are fetched: the bytes of a forward pass, and of its backward pass.
  using Fetched = std::array<double, 2>;

  const RankPass& pass(bool recomputing);
  const Simulator::Outcome& outcome(const Options& options);
  const Fetched& fetched(const Options& options);
  RankSetting setting() const;
  StepPrediction add_memory(Cost& cost, const Options& options, const Policy& policy);

  /// For the mean rank of the data group, when that sums or gathers so many bytes.
  Load exchanging(double bytes) const;
  /// From each rank here to `position`.
  Load sending(double bytes, int position) const;
  /// To the other tensor-parallel ranks.
  Load sharing(double bytes) const;
  Load combining_copies() const;

  const Division& division_;
  const Grid& grid_;
  const int position_;
  const int rank_;
  const Hosts hosts_;
  const std::vector<Portion> portions_;
  const Layout layout_;
  std::vector<const StageWork*> stages_;
  /// Bytes of the whole units: all, and those that are trained.
  double weight_bytes_ = 0;
  double gradient_bytes_ = 0;
  Load copies_;
  /// These two by whether it recomputes.
  std::map<bool, RankPass> passes_;
  std::map<bool, Fetched> fetched_;
  std::map<std::pair<bool, bool>, Simulator::Outcome> outcomes_;
};

}  // namespace aliquot
