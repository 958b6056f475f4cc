#pragma once

#include "activations/keeper.h"

namespace aliquot {

/// One forward pass on one thread, and the tensors that it has saved, which keep it alive.
///
/// Its operators fall into segments. In one that recomputes, a result has a Step in place of its
/// memory, for as long as only that segment wants it; what a segment takes from outside is held.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  explicit Pass(std::shared_ptr<Keeper> keeper);

  const std::shared_ptr<Keeper>& keeper() const { return keeper_; }
  bool has_saved() const { return has_saved_; }

  /// Before any value is used: keeps what the program may have written through pointers since.
  static void follow_raw_accesses();

  /// Runs a primitive.
  void run(Call& call, const Next& next);
  SavedHooks hooks();
  void end_forward();

  void pack(const std::shared_ptr<Saved>& saved, const at::Tensor& tensor);
  at::Tensor unpack(const Saved& saved);

 private:
  void enter(const Call& call);
  bool is_time_to_cut() const;
  void begin_segment(Treatment treatment);
  bool is_dropped_here(const Value& value) const;
  std::shared_ptr<Step> plan_step(const Call& call, const Operands& operands);
  void adopt_results(const Call& call, const Operands& operands, const std::shared_ptr<Step>& step);
  void claim(const ValuePtr& value, const at::Tensor& tensor, bool saving);
  void file(const std::shared_ptr<Saved>& saved);
  void prefetch(const Saved& current);
  void check_process() const;
  const Meter::Ceiling* ceiling() const {
    return has_saved_ && keeper_->ceiling ? &*keeper_->ceiling : nullptr;
  }

  std::shared_ptr<Keeper> keeper_;
  Treatment treatment_;
  int64_t segment_ = 0;
  /// Where the plan's segment that this one is taken for begins.
  int planned_begin_ = -1;
  /// The values that this segment has given steps.
  std::vector<ValuePtr> born_;
  /// In the order in which they were saved.
  std::vector<std::pair<int64_t, std::weak_ptr<Saved>>> saves_;
  size_t next_sweep_ = 0;
  /// Those of the operator that is running, whose results are not known yet.
  std::optional<std::vector<std::shared_ptr<Saved>>> waiting_;
  bool has_saved_ = false;
};

}  // namespace aliquot
