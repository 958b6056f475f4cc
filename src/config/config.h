// The options of `prepare`, checked and given types. Code outside this folder decides by a Config,
// and never by the strings in Options.
#pragma once

#include "aliquot/options.h"
#include "base/hosts.h"
#include "base/policy.h"
#include "base/sizes.h"
#include "schedule/program.h"
#include "solver/trace.h"

namespace aliquot {
namespace config {

/// All ranks take each step together, after backward.
struct Synchronous {};

/// Backward updates each shard as soon as its gradient is reduced.
struct InBackward {};

/// Shard groups step independently, and average their weights every `period` steps.
struct LocalSgd {
  int period = 1;
};

/// A parameter server updates the weights, and a rank may lead the slowest by `staleness` steps.
struct Served {
  int staleness = 0;
};

/// Each pipeline stage updates as soon as it has its gradients, as in PipeDream.
struct Delayed {
  /// All stages use one version of the weights for a micro-batch.
  bool vertical_sync = false;
};

using StepMode = std::variant<Synchronous, InBackward, LocalSgd, Served, Delayed>;

/// In the order of `activations_names`.
enum class Activations : uint8_t { kKeep, kRecompute, kSwap };

/// Which data-parallel ranks shard one copy of the state. With several groups, that is HSDP.
struct ShardGroup {
  enum class Span : uint8_t { kJob, kHost, kRanks };

  Span span = Span::kJob;
  /// For kRanks.
  int ranks = 0;
};

struct Pipeline {
  int ranks = 1;
  /// How many stages each rank runs.
  int chunks = 1;
  Schedule schedule = Schedule::k1F1B;
  /// The first module of each stage but the first. Empty if they are to be chosen.
  std::vector<std::string> cuts = {};
  /// By pipeline rank. Empty if they are to be chosen.
  std::vector<int> replicas = {1};

  /// What memory is planned for under GPipe, whose paper finds the bubble small from here on.
  int64_t usual_micro_batches() const { return int64_t{4} * ranks; }
};

}  // namespace config

/// A field with the name of an option means what that option does.
struct Config {
  /// What the user passed, to quote in messages, checkpoints and plans, and to check the rules by.
  Options given;

  config::StepMode step;
  /// The ZeRO stage's placements, and all else about the state that does not depend on the cluster.
  /// Its locations are the device; see `offload`.
  Policy policy;
  /// Unset if the user has not said where the state goes. On a CPU, kHost means the device.
  std::optional<Locations> offload;
  std::optional<std::string> offload_dir;
  std::optional<config::Activations> activations;
  std::optional<int64_t> memory;
  /// Whether operators may be divided, and the size of a tile if the user has fixed it.
  bool tiling = false;
  std::optional<int64_t> tile_bytes;

  /// Unset if each parameter keeps its type.
  std::optional<Format> precision;
  std::vector<std::string> keep_fp32;
  std::optional<double> max_grad_norm;

  config::ShardGroup shard_group;
  config::Pipeline pipeline;
  int tensor = 1;
  std::vector<std::pair<std::string, std::string>> tensor_plan;

  int context = 1;
  std::optional<int> experts;
  std::vector<std::string> expert_modules;
  /// Whether the CPU ranks of a host may use shared memory in place of c10d.
  bool shared_memory = true;
  std::optional<int64_t> unit_bytes;
  double timeout = 0;

  /// Whether the user named a device for the model to move to.
  bool moves_model = false;
  std::optional<std::string> weights;
  std::vector<std::string> weights_ignore;

  template <class Mode>
  bool steps() const {
    return std::holds_alternative<Mode>(step);
  }
  /// `policy` for a shard group whose ranks are on `hosts`.
  Policy policy_on(const Hosts& hosts) const;
};

/// Throws OptionError for a bad value, or for options that cannot be used together.
Config resolve(const Options& options);

/// The activation policy that the options ask for; or, under a budget, the means that they allow.
ActivationPolicy activation_policy_of(const Config& config);

/// Reads "fp32", "bf16" or "fp16". Throws OptionError naming `option`.
Format parse_precision(std::string_view option, const std::string& text);
/// The inverse of `parse_precision`.
std::string precision_name(Format format);

}  // namespace aliquot
