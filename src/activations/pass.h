#pragma once

#include "activations/manager.h"

namespace aliquot {

/// One forward pass on one thread, and the tensors that it has saved, which keep it alive.
///
/// Its operators fall into segments, each with one activation policy. In a segment that recomputes,
/// a result has a Step in place of its memory, for as long as only that segment wants it; the
/// segment's inputs are held.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  explicit Pass(std::shared_ptr<ActivationManager> manager);

  const std::shared_ptr<ActivationManager>& manager() const { return manager_; }
  bool has_saved() const { return has_saved_; }

  /// Call before any value is used: preserves those that the program may have written through raw
  /// pointers since the last call.
  static void follow_raw_accesses();

  /// Runs a call for which `is_primitive` holds, and records how to recompute its results.
  void run(Call& call, const Next& next, bool in_dropout);
  SavedHooks hooks();
  void end_forward();

  void pack(const std::shared_ptr<Saved>& saved, const at::Tensor& tensor);
  at::Tensor unpack(const Saved& saved);

 private:
  void enter(const Call& call);
  bool is_time_to_cut() const;
  void begin_segment(ActivationPolicy activation_policy);
  bool is_dropped_here(const Value& value) const { return value.step && value.segment == segment_; }
  std::shared_ptr<Step> plan_step(const Call& call, const Operands& operands);
  void adopt_results(const Call& call, const Operands& operands, const std::shared_ptr<Step>& step);
  void claim(const ValuePtr& value, const at::Tensor& tensor, bool saving);
  void file(const std::shared_ptr<Saved>& saved);
  void encode_dropped();
  void encode(Block& block, const c10::Storage& storage);
  void prefetch(const Saved& current);
  void check_process() const;
  int64_t unplanned_headroom() const;
  const Meter::Ceiling* ceiling() const {
    return has_saved_ && manager_->ceiling ? &*manager_->ceiling : nullptr;
  }

  std::shared_ptr<ActivationManager> manager_;
  ActivationPolicy activation_policy_;
  int64_t segment_ = 0;
  /// The first operator of the planned segment that the running one is matched with.
  int planned_begin_ = -1;
  /// The values that the running segment can recompute.
  std::vector<ValuePtr> born_;
  /// The saved tensors, each with the index of its operator, in the order of saving.
  std::vector<std::pair<int64_t, std::weak_ptr<Saved>>> saves_;
  size_t next_sweep_ = 0;
  /// The tensors saved by the running operator, whose results are not known yet.
  std::optional<std::vector<std::shared_ptr<Saved>>> waiting_;
  /// The storages that the program still holds, and of which all that is saved could be encoded.
  std::vector<std::pair<std::weak_ptr<Block>, c10::Storage>> encodable_;
  bool has_saved_ = false;
};

}  // namespace aliquot
