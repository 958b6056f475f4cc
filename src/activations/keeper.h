#pragma once

#include "activations/swapper.h"
#include "memory/meter.h"
#include "memory/phase.h"
#include "solver/follower.h"

namespace aliquot {

/// How one prepared model's activations are kept, and what its passes share.
struct Keeper {
  /// Manages the model's passes for as long as it lives, treating them all in one way until it is
  /// given a plan. `tier` is where it may swap to, if anywhere.
  static std::shared_ptr<Keeper> create(const Binding& binding, at::Device device,
                                        Treatment treatment, std::shared_ptr<Tier> tier);

  Keeper(const Binding& binding, at::Device device, Treatment treatment, std::shared_ptr<Tier> tier)
      : binding(&binding),
        treatment(treatment),
        meter(device),
        swapper(std::move(tier), device, account) {}

  struct Limits {
    int64_t budget = INT64_MAX;
    /// What that comes to for a pass's tensors, and for the process's resident memory.
    int64_t tensors = INT64_MAX;
    int64_t process = INT64_MAX;
  };

  /// From now on passes follow `plan`, and one that would go beyond the limits throws `refusal`.
  void enforce(Follower plan, Limits given, const std::string& refusal);

  /// Only to be compared.
  std::atomic<const Binding*> binding;
  Treatment treatment;
  /// With no plan: recompute each pass as a whole, from its inputs alone.
  bool whole_passes = false;
  std::optional<Follower> follower;
  Limits limits;
  std::optional<Meter::Ceiling> ceiling;

  /// Counts the saved tensors that are in memory.
  std::shared_ptr<Ledger> account = std::make_shared<Ledger>();
  Meter meter;
  Swapper swapper;
  /// How many operators its passes have run.
  int64_t position = 0;
  PhaseTotal recomputing{"recompute", Activity::kRecompute};
};

/// Ends this thread's pass, if it has one: what the program does next is not part of it.
void end_pass();
/// Ends a forward pass whose backward pass comes after other work. Gives its keeper, if it has one.
std::shared_ptr<Keeper> suspend_pass();
/// Just before that backward pass.
void resume_backward(const std::shared_ptr<Keeper>& keeper);

}  // namespace aliquot
