// Says, before any weight exists, what each way of training a model on a cluster would take.
// docs/planning.md describes every field, and what a plan assumes.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>

#include "aliquot/loss.h"
#include "aliquot/options.h"
#include "aliquot/stats.h"

namespace torch::nn {
class Module;
}

namespace aliquot {

/// A figure that is left at 0 is the preset's. Sizes are in bytes, and rates in bytes a second.
struct Cluster {
  /// A preset; "here" measures this machine.
  std::string device = "a100-80gb";
  int ranks = 0;
  int ranks_per_host = 0;
  /// Of a rank, of a host, and of a host. With a disk whose space is 0, that is no limit.
  int64_t device_memory = 0;
  int64_t host_memory = 0;
  int64_t disk_space = 0;
  /// What one rank's large matmuls reach, and its device's memory.
  double flops = 0;
  double memory_bandwidth = 0;
  /// Each way: from a rank to others of its host, from a host to other hosts, from a device to its
  /// host's memory, and from a host to its disk.
  double within_host = 0;
  double between_hosts = 0;
  double to_host = 0;
  double to_disk = 0;
};

/// Those of `prepare`'s options that are unset are searched.
struct PlanOptions {
  /// Rows of one step over all ranks; by default one micro-batch a rank.
  std::optional<int64_t> batch = std::nullopt;
  int64_t micro_batch = 1;
  /// Tokens a row, for a model that is given by its size.
  std::optional<int64_t> sequence = std::nullopt;
  /// By default bf16, or fp16 on a device that lacks it.
  std::optional<std::string> precision = std::nullopt;
  /// fp32 values of optimizer state for each parameter.
  int optimizer_floats = 2;
  /// Counts a whole fp32 master weight, and so the ZeRO paper's 16 bytes a parameter.
  bool classic = false;

  std::optional<int> stage = std::nullopt;
  std::optional<int> pipeline = std::nullopt;
  std::optional<int> tensor = std::nullopt;
  /// Searched only if the batch is too small for all ranks, or nothing else fits.
  std::optional<int> context = std::nullopt;
  /// 1 shards experts like any other weights.
  std::optional<int> experts = std::nullopt;
  /// "none", "optimizer-host", "host", "optimizer-disk" or "disk".
  std::optional<std::string> offload = std::nullopt;
  std::optional<std::string> activations = std::nullopt;
  std::string schedule = "1f1b";
  std::vector<std::pair<std::string, std::string>> tensor_plan = {};
  std::vector<std::string> expert_modules = {};
  /// The folder that the call names. With "here", its disk is measured.
  std::optional<std::string> offload_dir = std::nullopt;

  /// Plan for the fewest ranks on which some layout fits, in place of `Cluster::ranks`.
  bool fewest = false;
  /// For the first layout.
  ReportFiles files = {};
};

/// What one layout would take.
struct Forecast {
  /// For `prepare`; and that call in Python.
  Options options;
  std::string call = {};
  int data_size = 1;
  /// Of a step, on each data-parallel rank or pipeline.
  int64_t micro_batches = 1;
  /// Of the rank that holds the most.
  Peak peak = {};
  /// The most that a rank keeps in its host's memory, beside an accelerator's, and on the disk.
  int64_t host_bytes = 0;
  int64_t disk_bytes = 0;
  /// The size of a tile, or 0 if nothing is tiled; and the most that stored tiles take, in memory
  /// and in the tier.
  int64_t tile_bytes = 0;
  int64_t tiled_bytes = 0;
  /// A rank's mean bytes in a step: sent "within_host" and "between_hosts", and moved to and from
  /// the "host" and the "disk".
  std::map<std::string, int64_t> traffic = {};
  /// The part of the passes' time in which a rank waits for other stages.
  double bubble = 0;
  double seconds = 0;
  bool fits = false;
  /// How many a rank takes part in during a step; see Stats::collectives.
  int64_t collectives = 0;
};

struct Plan {
  int64_t parameters = 0;
  /// With all its figures.
  Cluster cluster;
  /// By stage: a rank's weights, gradients and optimizer state, with the parallelism that was
  /// given, or else none.
  std::array<int64_t, 4> model_state_bytes = {};
  /// Those that fit, from the quickest; then the others, from the smallest. Never empty.
  std::vector<Forecast> layouts = {};
  /// All of it as a table that ends with the call, and as data.
  std::string text = {};
  std::string json = {};
};

/// A model, and the loss of its largest micro-batch.
struct ModelAndExample {
  std::shared_ptr<torch::nn::Module> model;
  std::function<Loss()> example;
};

/// All three throw OptionError, and need no job. The first is for a Transformer of that size.
Plan plan(int64_t parameters, const Cluster& cluster = {}, const PlanOptions& options = {});
/// `build` is called once. The tensors that it and the example make take no memory.
Plan plan(const std::function<ModelAndExample()>& build, const Cluster& cluster = {},
          const PlanOptions& options = {});
/// For the largest Transformer on which some layout fits.
Plan plan_largest(const Cluster& cluster = {}, const PlanOptions& options = {});

}  // namespace aliquot
