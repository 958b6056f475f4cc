// Divides a chain of layers into stages, so that the slowest is as quick as it can be.
#pragma once

#include <optional>

#include "schedule/program.h"

namespace aliquot {

/// A model as the places at which it may be cut divide it. All is for one micro-batch.
struct LayerChain {
  struct Layer {
    /// Forward and backward.
    double seconds = 0;
    /// What it saves for backward.
    int64_t saved_bytes = 0;
    /// A stage holds each parameter that any of its layers uses, once.
    std::vector<int> parameters = {};
  };

  struct Parameter {
    /// The parameter's bytes, with its gradient and optimizer state.
    int64_t state_bytes = 0;
    /// What a stage's replicas exchange; 0 if it is frozen.
    int64_t gradient_bytes = 0;
  };

  /// An activation that crosses layers. It goes straight from the stage of the layer that makes it
  /// to each other stage that reads it.
  struct Tensor {
    int64_t bytes = 0;
    int maker = 0;
    /// Later layers, in order.
    std::vector<int> readers = {};
  };

  std::vector<Layer> layers;
  std::vector<Parameter> parameters;
  std::vector<Tensor> tensors;
};

struct PartitionRequest {
  Schedule schedule = Schedule::k1F1B;
  int pipeline_ranks = 1;
  int chunks = 1;
  /// By pipeline rank. If it is empty, `workers` are shared out among them.
  std::vector<int> replicas = {};
  int workers = 0;
  /// If it is not empty, the first layer of each stage but the first: only the replicas are chosen.
  std::vector<int> cuts = {};
  /// Bytes a second between two ranks.
  double bandwidth = 1e9;
  /// For one worker. Its pipeline rank's state is divided by its replicas if `sharded`.
  std::optional<int64_t> memory = std::nullopt;
  bool sharded = false;
  /// For `passes_in_flight`.
  int64_t micro_batches = 1;
};

struct Partition {
  /// The first layer of each stage but the first. No stage is empty.
  std::vector<int> cuts;
  std::vector<int> replicas;
  /// By stage: its time for each micro-batch of the pipeline, and its memory.
  std::vector<double> seconds;
  std::vector<int64_t> bytes;
};

/// Exact. There must be a layer for every stage. If no partition is within the memory, it gives the
/// one whose largest stage takes the least. Of those that are as quick, it gives the one with the
/// least sum over workers of their time squared, which favours balance and little traffic.
///
/// With r replicas, a stage's time is
///   (seconds + (2 (received + sent) + 4 gradient_bytes (r - 1) / r) / bandwidth) / r,
/// where a tensor is sent once, however many stages read it. Its memory is
///   state_bytes + passes_in_flight (saved_bytes + received) / chunks,
/// and may be `memory / chunks`. A schedule that cannot have uneven replicas gets even ones.
Partition partition(const LayerChain& chain, const PartitionRequest& request);

}  // namespace aliquot
