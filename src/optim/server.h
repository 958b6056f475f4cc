#pragma once

#include "optim/fused.h"
#include "optim/norm.h"

namespace aliquot {

/// A parameter server, of which every rank has the part for its own shards. A rank pushes its
/// gradients whenever it has them. The workers add them up as they arrive, and update as soon as
/// they have as many as there are ranks, whoever sent them. So there is an update for every step
/// that the ranks take, and if none is ahead of another they are those of synchronous training.
class ParameterServer final : public Service {
 public:
  /// What the workers have done, for the training thread to take.
  struct Report {
    struct Update {
      GradientNorm norm;
      double clip_factor = 1;
    };
    std::vector<Update> updates = {};
    std::vector<int> changed = {};
  };

  /// The caller registers it under `communicator()`, and the ranks pass a barrier before using it.
  ParameterServer(std::shared_ptr<Shards> shards, std::shared_ptr<FusedOptimizer> optimizer,
                  int staleness, std::optional<double> max_norm);

  const Communicator& communicator() const { return communicator_; }
  /// Returns once `gradients`, of a loss summed over `count` items, have been taken, and no rank is
  /// more than `staleness` steps behind. Throws if ranks had other `groups` at the same step.
  void step(const std::vector<ParameterGroup>& groups, std::vector<Contribution> gradients,
            double count, const std::string& call);
  Report take_report();

  void serve(std::span<const Request> requests, const std::any& attachment) override;

 private:
  struct Push {
    std::vector<ParameterGroup> groups;
    /// By bucket.
    std::vector<Contribution> gradients;
    double count = 1;

    auto fields() { return std::tie(groups, gradients, count); }
  };

  void add(std::span<const Request> requests);
  void update(const std::vector<ParameterGroup>& groups);
  /// All ranks' worker threads, which exchange values of one size over the transport.
  Subgroup workers();

  std::shared_ptr<Shards> shards_;
  std::shared_ptr<FusedOptimizer> optimizer_;
  const Communicator communicator_;
  const int staleness_;
  const std::optional<double> max_norm_;
  /// The training thread's: the steps that not all ranks are known to have taken.
  std::deque<Sequencer::WorkHandle> steps_;
  /// The worker's: the pushes, and their losses' counts, since the last update.
  int arrivals_ = 0;
  double count_ = 0;
  std::mutex mutex_;
  Report report_;
};

}  // namespace aliquot
