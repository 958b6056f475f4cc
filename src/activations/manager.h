#pragma once

#include "activations/limits.h"
#include "activations/swapper.h"
#include "memory/meter.h"
#include "memory/phase.h"
#include "solver/follower.h"
#include "tiles/tiler.h"

namespace aliquot {

/// One model's activation policy (keep, recompute or offload), and the state that its passes share.
struct ActivationManager : std::enable_shared_from_this<ActivationManager> {
  /// Manages the model's passes while the result lives, all by one policy until `enforce` gives a
  /// budget. `tier` is where activations are offloaded to, and `tiler` divides operators; either
  /// may be null.
  static std::shared_ptr<ActivationManager> create(const ShardedParams& params, at::Device device,
                                                   ActivationPolicy policy,
                                                   std::shared_ptr<Tier> tier,
                                                   std::shared_ptr<tiles::Tiler> tiler);

  ActivationManager(const ShardedParams& params, at::Device device, ActivationPolicy policy,
                    std::shared_ptr<Tier> tier, std::shared_ptr<tiles::Tiler> tiler)
      : params(&params),
        activation_policy(policy),
        tiler(std::move(tiler)),
        meter(device),
        swapper(std::move(tier), device, account) {}

  /// From now on a pass that would go beyond the limits throws `refusal`. It follows `plan`, if
  /// there is one; `whole` says that the plan divides no operator.
  void enforce(std::optional<Follower> plan, bool whole, const MemoryLimits& given,
               const std::string& refusal);

  /// Whether the running pass goes by the plan. One that has outgrown a plan with tiles does not,
  /// as other tensors of its are tiled.
  bool follows_plan() const { return follower && (planned_whole || !follower->has_outgrown()); }
  /// The policy for what a pass saves next, if it follows no plan. Under a budget it keeps until a
  /// share of that is full, and then swaps, or else recomputes.
  ActivationPolicy unplanned_policy() const;
  /// For the running pass.
  tiles::Trigger trigger() const;

  /// Identifies the model, and is never dereferenced. Null once the model is gone.
  std::atomic<const ShardedParams*> params;
  ActivationPolicy activation_policy;
  /// With no plan: recompute each pass as a whole, from its inputs alone.
  bool whole_passes = false;
  std::optional<Follower> follower;
  bool planned_whole = false;
  MemoryLimits limits;
  std::optional<Meter::Ceiling> ceiling;
  std::shared_ptr<tiles::Tiler> tiler;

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
