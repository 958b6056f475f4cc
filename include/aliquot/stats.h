#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace aliquot {

/// Where this rank stands among the ranks that train one model.
struct RankLayout {
  int data_rank = 0;
  int data_size = 1;
  int pipeline_rank = 0;
  int pipeline_size = 1;
  int tensor_rank = 0;
  int tensor_size = 1;
  int context_rank = 0;
  int context_size = 1;
  int expert_rank = 0;
  int expert_size = 1;
};

/// Bytes by kind: "weights", "master", "gradients", "optimizer", "buffers" and "activations".
using BytesByKind = std::map<std::string, int64_t>;

/// The most that a rank holds on its device at once.
struct Peak {
  int64_t bytes = 0;
  BytesByKind by_kind = {};
  /// Like "the backward pass of blocks.3".
  std::string cause = {};
};

/// What one rank's engine holds and has done since `prepare`. Activations are counted only where
/// they are recomputed or swapped, and are part of the peaks only under a `memory` budget.
struct Stats {
  /// "shared memory", "c10d", "shared memory and c10d", or "none" on a single rank.
  std::string transport;
  /// How many the job is on.
  int hosts = 1;

  /// Bytes held now, by tier ("device", "host" or "disk") and kind.
  std::map<std::string, BytesByKind> memory;
  /// What a step with one backward pass needs on the device, known from `prepare` on.
  BytesByKind predicted;
  int64_t predicted_peak_bytes = 0;
  int64_t peak_bytes = 0;
  /// The most that was in memory at once of the tensors saved for backward.
  int64_t peak_activation_bytes = 0;
  /// How many operators have been divided into tiles, and how many that were given a tiled tensor
  /// have had to run whole; and the most that stored tiles have taken, in memory and in a tier.
  int64_t divided_operators = 0;
  int64_t undivided_operators = 0;
  int64_t peak_tiled_bytes = 0;
  /// Under `context`: the operators that have had to gather the other ranks' parts, by name.
  std::vector<std::string> gathering_operators;
  /// Under a budget: what was chosen, and why.
  std::string plan;
  /// What each rank needs for the same model under plain data parallelism.
  BytesByKind data_parallel;

  /// Weights fetched from other ranks or a tier and held now, and the most that were held at once.
  int64_t gathered_bytes = 0;
  int64_t peak_gathered_bytes = 0;

  int64_t bytes_sent = 0;
  /// With `bytes_between_hosts`, it adds up to `bytes_sent`.
  int64_t bytes_within_host = 0;
  int64_t bytes_between_hosts = 0;
  int64_t bytes_received = 0;
  /// The collectives on tensors that it has taken part in. CPU ranks count each exchange of one
  /// that they make in chunks or in phases.
  int64_t collectives = 0;
  int64_t disk_bytes_read = 0;
  int64_t disk_bytes_written = 0;
  /// Time that the training thread spent in the engine: "gather", "reduce", "wait", "update",
  /// "recompute". And "offload", which overlaps these: the time that any thread waited for the host
  /// or the disk.
  std::map<std::string, double> seconds;

  int64_t steps = 0;
  /// Steps that left the weights alone because a gradient was not finite.
  int64_t skipped_steps = 0;
  double loss_scale = 1;
  /// The last step's global gradient norm, before and after clipping.
  std::optional<double> grad_norm;
  std::optional<double> clipped_grad_norm;
};

}  // namespace aliquot
