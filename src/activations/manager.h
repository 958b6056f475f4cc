#pragma once

#include "activations/swapper.h"
#include "memory/meter.h"
#include "memory/phase.h"
#include "solver/follower.h"

namespace aliquot {

/// One model's activation policy (keep, recompute or offload), and the state that its passes share.
struct ActivationManager {
  /// Manages the model's passes while the result lives, all by one policy until `enforce` gives a
  /// plan. `tier` is where activations are offloaded to, and may be null.
  static std::shared_ptr<ActivationManager> create(const ShardedParams& params, at::Device device,
                                                   ActivationPolicy policy,
                                                   std::shared_ptr<Tier> tier);

  ActivationManager(const ShardedParams& params, at::Device device, ActivationPolicy policy,
                    std::shared_ptr<Tier> tier)
      : params(&params),
        activation_policy(policy),
        meter(device),
        swapper(std::move(tier), device, account) {}

  struct Limits {
    int64_t budget = INT64_MAX;
    /// What `budget` leaves for a pass's tensors, and for the process's resident memory.
    int64_t tensors = INT64_MAX;
    int64_t process = INT64_MAX;
  };

  /// From now on passes follow `plan`, and one that would go beyond the limits throws `refusal`.
  void enforce(Follower plan, Limits given, const std::string& refusal);

  /// Identifies the model, and is never dereferenced. Null once the model is gone.
  std::atomic<const ShardedParams*> params;
  ActivationPolicy activation_policy;
  /// With no plan: recompute each pass as a whole, from its inputs alone.
  bool whole_passes = false;
  std::optional<Follower> follower;
  Limits limits;
  std::optional<Meter::Ceiling> ceiling;

  /// Counts the saved tensors that are in memory.
  std::shared_ptr<Ledger> account = std::make_shared<Ledger>();
  Meter meter;
  Swapper swapper;
  /// How many operators the model's passes have run.
  int64_t position = 0;
  PhaseTotal recomputing{"recompute", Activity::kRecompute};
};

/// Ends this thread's pass, if it has one: what the program does next is not part of it. Gives its
/// manager if it was in forward, or else null.
std::shared_ptr<ActivationManager> end_pass();
/// Call just before the backward pass of a forward pass that `end_pass` ended.
void resume_backward(const std::shared_ptr<ActivationManager>& manager);

}  // namespace aliquot
