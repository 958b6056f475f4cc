#pragma once

#include <unordered_set>

#include "dispatch/layer.h"
#include "graph/storage_map.h"
#include "memory/meter.h"
#include "tiles/held_results.h"
#include "tiles/rule_call.h"
#include "tiles/weight_copies.h"

namespace aliquot::tiles {

/// When an operator on ordinary tensors is divided. One that is given a tiled tensor always is.
enum class Trigger : uint8_t {
  /// What it would take is measured. Once a result would not fit, it is as `kLarge`.
  kMeasure,
  /// As a last resort: it is larger than any that was measured, and does not fit.
  kLastResort,
  /// Its result is larger than `tile_bytes`, or its scratch space than the workspace.
  kLarge,
};

/// Decides which of one model's operators are divided. Inside a training pass the activation
/// manager gives it the trigger. Outside one, as in inference, it follows the tensors that come
/// from the model's weights, and divides large operators once those fill much of the budget.
/// Thread-safe.
class Tiler : public std::enable_shared_from_this<Tiler> {
 public:
  /// Puts the layer that divides operators in the stack, for good.
  static std::shared_ptr<Tiler> create(const ShardedParams& params,
                                       std::shared_ptr<Workspace> workspace);
  Tiler(const ShardedParams& params, std::shared_ptr<Workspace> workspace)
      : params_(&params), workspace_(std::move(workspace)) {}

  /// This thread's operators, and those of backward passes, belong to a pass of this model.
  void enter_pass(Trigger trigger);
  static void leave_pass();

  /// The tiler that a call belongs to, if any, and whether that is by a pass.
  static std::pair<std::shared_ptr<Tiler>, bool> of(const Call& call);
  /// That of the model whose weights, or copies of them, a call is given; or null.
  static std::pair<std::shared_ptr<Tiler>, WeightUse> with_weight_in(const Call& call);
  /// For a call that belongs to none: that of a model whose tiled results the program holds.
  /// Ranks that share a sample may hold different ones, so they go by `evaluates_shared`.
  static std::shared_ptr<Tiler> with_tiled_results();

  /// A forked process has none of the threads that copy, so it tiles nothing of its parent's.
  static bool is_in_forked_child();
  static std::shared_ptr<Workspace> workspace_of(const ShardedParams& params);

  bool divides(Demand demand, bool in_pass);
  /// The largest result that stays an ordinary tensor. That is a tile, until so many smaller ones
  /// are held, as a key-value cache's are, that they would crowd the workspace out.
  int64_t largest_whole(bool in_pass);
  /// Counts a call's result for as long as it is held.
  void follow(const Call& call, const at::Tensor& result, bool in_pass);
  /// See HeldResults::add_alias and WeightCopies::add.
  void follow_alias(const at::Tensor& alias);
  void follow_copy(const at::Tensor& result, const WeightUse& use);
  /// A forward pass begins. What the program has kept of earlier ones is its own data.
  void begin_forward();
  /// The size of the ordinary tensors that were made outside a pass, or in a measured one.
  int64_t followed_bytes();
  /// Whether the measured pass has had to divide an operator.
  bool has_overflowed() const { return overflowed_; }
  /// For a measured pass that does not fit.
  void forget_measurements();
  /// Whether the program is inside `gathered`.
  bool is_model_gathered() const;
  /// Another model may come to have its address.
  void forget_model() { params_ = nullptr; }

  const std::shared_ptr<Workspace>& workspace() const { return workspace_; }

  /// Set between passes. With no budget, every large operator is divided.
  std::optional<Meter::Ceiling> ceiling;
  /// What the budget leaves for tensors, from figures that are the same in every run.
  int64_t nominal_room = 0;
  /// What could be allocated if all that can leave memory did.
  std::function<int64_t()> reachable_bytes;

  /// Whether the last sample that the ranks split was for an evaluation.
  std::atomic<bool> evaluates_shared = false;

 private:
  struct Followed {
    int64_t bytes = 0;
    bool tiled = false;
  };

  void forget_freed();
  bool is_pass_crowded();
  int64_t smallest_tiled() const;
  /// What an evaluation's ordinary tensors may take.
  int64_t evaluation_limit() const;

  std::atomic<const ShardedParams*> params_;
  std::shared_ptr<Workspace> workspace_;
  std::atomic<Trigger> trigger_ = Trigger::kLarge;
  std::atomic<bool> overflowed_ = false;
  std::recursive_mutex mutex_;
  StorageMap<Followed> followed_;
  WeightCopies copies_;
  HeldResults held_;
  bool crowded_ = false;
  /// The parameters that an evaluation has multiplied by. When one comes again, another has begun.
  std::unordered_set<int> multiplied_;
  size_t next_sweep_ = 0;
  /// The largest operator that was measured, and the most that one and the live tensors took.
  int64_t largest_measured_ = 0;
  int64_t fullest_measured_ = 0;
};

/// That of the model whose weights a call computes with, if any. Copies and updates of them do not
/// count, but autocast's casts for such a call do.
std::shared_ptr<Tiler> tiler_at_work(const Call& call);

/// A clone of `tensor`, which autograd sees, that the tiler's context-parallel ranks share by
/// `split`.
at::Tensor split_copy(const std::shared_ptr<Tiler>& tiler, const at::Tensor& tensor,
                      const Split& split);

/// How many operators this thread has divided. Such a one must not be recomputed whole.
int64_t divided_operators();

/// The layer at Place::kTiles.
Layer& tile_layer();

}  // namespace aliquot::tiles
