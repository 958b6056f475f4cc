#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace aliquot {

/// The settings of `prepare`; docs/reference.md describes each. All ranks must pass the same,
/// `timeout`, the number in `device`, and the paths of `weights` and `offload_dir` aside.
struct Options {
  /// The ZeRO stage: 0, 1, 2 or 3.
  int stage = 3;
  /// "fp32", "bf16" or "fp16"; or "auto", under which each parameter keeps its type.
  std::string precision = "auto";
  /// Modules or parameters, by name, that compute in fp32 whatever the precision.
  std::vector<std::string> keep_fp32 = {};
  /// The global norm that gradients are clipped to.
  std::optional<double> max_grad_norm = std::nullopt;
  /// "auto" (shared memory among the CPU ranks of a host) or "c10d".
  std::string transport = "auto";
  /// Target size of the pieces that are gathered and reduced.
  std::optional<int64_t> unit_bytes = std::nullopt;
  /// Seconds to wait for another rank.
  double timeout = 1800;
  /// A safetensors file or Hugging Face folder to read the weights from.
  std::optional<std::string> weights = std::nullopt;
  /// Modules or tensors, by name in the model or in that file, that are not read from it.
  std::vector<std::string> weights_ignore = {};
  /// "host" or "disk": where weights, gradients and optimizer state live.
  std::optional<std::string> offload = std::nullopt;
  /// The same for the master weights' remainder and the moments alone. It overrides `offload`.
  std::optional<std::string> offload_optimizer = std::nullopt;
  /// The folder for all that goes to a disk. It is made if it is missing.
  std::optional<std::string> offload_dir = std::nullopt;
  /// "keep", "recompute" or "swap".
  std::optional<std::string> activations = std::nullopt;
  /// Bytes that a rank may add to what it held before the model was built.
  std::optional<int64_t> memory = std::nullopt;
  /// Larger activations exist only as tiles. Unset, `memory` chooses; 0 never divides an operator.
  std::optional<int64_t> tile_bytes = std::nullopt;
  /// How many ranks one pass goes through in turn.
  int pipeline = 1;
  /// "1f1b", "gpipe", "interleaved", "zero-bubble", "pipedream" or "pipedream-2bw".
  std::string schedule = "1f1b";
  /// The modules, by name, with which the stages after the first begin. Chosen if there are none.
  std::vector<std::string> cuts = {};
  /// How many ranks share each stage's micro-batches. Chosen if it is set and empty.
  std::optional<std::vector<int>> replicas = std::nullopt;
  /// For "pipedream": all stages use the same version of the weights for a micro-batch.
  bool vertical_sync = false;
  /// How many ranks divide each large layer.
  int tensor = 1;
  /// Patterns of modules' names, each with how to split them. The first that fits decides.
  std::vector<std::pair<std::string, std::string>> tensor_plan = {};
  /// "host", or a number of data-parallel ranks: each such group shards a copy of the state.
  std::optional<std::variant<int, std::string>> shard_within = std::nullopt;
  /// At stage 3, each host keeps the weights that it has gathered, divided among its ranks.
  bool host_copy = false;
  /// Lossy. "weights", "gradients" or "both": what crosses between hosts in 8 bits.
  std::optional<std::string> compress = std::nullopt;
  /// Lossy. The groups of `shard_within` step apart, and average their weights every so many steps.
  std::optional<int> average_every = std::nullopt;
  /// Lossy. How many steps a rank may be ahead of the slowest, with a parameter server.
  std::optional<int> staleness = std::nullopt;
  /// "fp32", or the lossy "8bit": how Adam's moments are kept.
  std::string moments = "fp32";
  /// Each weight is updated as soon as its gradient is summed, so that gradients are not kept.
  bool update_in_backward = false;
  /// Where to train: "auto" (this rank's GPU if there is one), "cpu", "cuda", or one such as
  /// "cuda:1". Unset, it is where the model is.
  std::optional<std::string> device = std::nullopt;
  /// At stages 1 and 2, the new weights arrive during the next forward pass. As at stage 3, only
  /// operators may then read their memory.
  bool overlap_param_gather = false;
  /// How many ranks share each sample, along its sequence or its longest spatial dimension.
  int context = 1;
  /// How many data-parallel ranks divide the experts of a mixture among them.
  std::optional<int> experts = std::nullopt;
  /// The modules, by name, that hold experts, beside those that the model's own plan names.
  std::vector<std::string> expert_modules = {};
};

/// Where the pictures of a run or a plan go.
struct ReportFiles {
  /// One HTML page; or its picture alone, if the name ends in ".svg".
  std::optional<std::string> report = std::nullopt;
  /// JSON that Perfetto opens.
  std::optional<std::string> trace = std::nullopt;
};

/// The settings of `save`. All ranks must pass the same.
struct SaveOptions {
  /// How many of the folder's checkpoints to keep, this one included. Unset, all are kept.
  std::optional<int64_t> keep = std::nullopt;
  /// Return once the state is copied, and write it while training goes on.
  bool background = false;
};

struct LoadOptions {
  /// A folder with no finished checkpoint is not an error.
  bool missing_ok = false;
  /// Leave the optimizer, the loss scale and the random state as they are.
  bool weights_only = false;
};

}  // namespace aliquot
