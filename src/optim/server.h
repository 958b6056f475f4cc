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
  /// One rank's step.
  struct Push {
    std::vector<ParameterGroup> groups;
    /// By bucket.
    std::vector<Contribution> gradients;
    /// How many items the loss was summed over.
    double count = 1;
    /// The rank has given up its gradients for want of memory, so the update must be skipped.
    bool abandoned = false;

    auto fields() { return std::tie(groups, gradients, count, abandoned); }
  };
  /// What the workers have done, for the training thread to take.
  struct Report {
    struct Update {
      GradientNorm norm;
      double clip_factor = 1;
      /// The rank whose want of memory made the workers skip it.
      std::optional<int> out_of_memory = std::nullopt;
    };
    std::vector<Update> updates = {};
    std::vector<int> changed = {};
  };

  /// The caller registers it under `communicator()`, and the ranks pass a barrier before using it.
  ParameterServer(std::shared_ptr<Shards> shards, std::shared_ptr<FusedOptimizer> optimizer,
                  int staleness, std::optional<double> max_norm);

  const Communicator& communicator() const { return communicator_; }
  /// Returns once the gradients have been taken, and no rank is more than `staleness` steps behind.
  /// Throws if ranks had other `groups` at the same step.
  void step(const Push& push, const std::string& call);
  Report take_report();

  void serve(std::span<const Request> requests, const std::any& attachment) override;

 private:
  void add(std::span<const Request> requests);
  void update(const std::vector<ParameterGroup>& groups);
  /// Among all ranks' worker threads, with the bits that a sync point would give.
  std::vector<double> all_reduce(const std::vector<double>& terms);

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
  std::optional<int> out_of_memory_;
  std::mutex mutex_;
  Report report_;
};

}  // namespace aliquot
