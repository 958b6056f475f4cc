#include "step/unfused_memory.h"

namespace aliquot {
namespace {

// The weight, the gradient, two moments and a temporary.
constexpr int64_t kCopiesInAStep = 5;
// What the pager does not count yet: an operator's result and scratch space, or a weight's parts.
constexpr int64_t kCopiesUnpaged = 3;

/// Bytes of master weights that are trained.
struct MasterBytes {
  int64_t all = 0;
  int64_t owned = 0;
  /// Of those that are materialized on this rank: their sum, and the largest.
  int64_t here = 0;
  int64_t largest = 0;
};

MasterBytes master_bytes(const ShardedModel& model, const OptimizerSpec& optimizer,
                         const std::function<bool(int)>& owns) {
  MasterBytes bytes;
  if (!optimizer.unfused_step) return bytes;
  for (const int parameter : model.table().indices_of(optimizer)) {
    if (!model.weights().user_tensor(parameter).requires_grad()) continue;
    const at::Tensor& meta = model.weights().user_meta(parameter);
    const auto size =
        static_cast<int64_t>(meta.numel() * c10::elementSize(exact_type(meta.scalar_type())));
    bytes.all += size;
    if (owns(parameter)) bytes.owned += size;
    if (!owns(parameter) && optimizer.materialization != Materialization::kWhole) continue;
    bytes.here += size;
    bytes.largest = std::max(bytes.largest, size);
  }
  return bytes;
}

}  // namespace

int64_t pager_capacity(const ShardedModel& model, const Owners& owners,
                       const std::vector<OptimizerSpec>& optimizers) {
  int64_t largest = model.shards().layout().unit_bytes();
  for (const OptimizerSpec& optimizer : optimizers) {
    largest = std::max(
        largest, master_bytes(model, optimizer, std::bind_front(&Owners::owns, &owners)).largest);
  }
  return kCopiesInAStep * largest;
}

StepBytes predict_unfused_steps(const ShardedModel& model, const Owners& owners,
                                const std::vector<OptimizerSpec>& optimizers) {
  const int64_t capacity = pager_capacity(model, owners, optimizers);
  StepBytes step;
  for (const OptimizerSpec& optimizer : optimizers) {
    const MasterBytes masters =
        master_bytes(model, optimizer, std::bind_front(&Owners::owns, &owners));
    const int64_t of_others = kCopiesInAStep * (masters.here - masters.owned);
    step.resident += of_others;
    int64_t at_once = kCopiesInAStep * masters.here;
    if (optimizer.paging == Paging::kByUse)
      at_once = std::min(at_once, capacity + kCopiesUnpaged * masters.largest);
    step.offloaded = std::max(step.offloaded, at_once);
    // New weights wait there until the step is over, and so do gradients that came from afar.
    step.in_tier += of_others + masters.owned * (model.mesh()->grid().tensor > 1 ? 2 : 1);
  }
  return step;
}

void announce_whole_optimizers(const ShardedModel& model,
                               const std::vector<OptimizerSpec>& optimizers) {
  const bool sharded = model.mesh()->splits_model() ||
                       (model.mesh()->world().size() > 1 &&
                        model.shards().store().policy().optimizer != Placement::kWhole);
  if (!sharded || model.rank() != 0) return;
  for (const OptimizerSpec& optimizer : optimizers) {
    if (optimizer.materialization != Materialization::kWhole || optimizer.why_whole.empty())
      continue;
    const int64_t bytes = master_bytes(model, optimizer, [](int) { return true; }).all;
    notice(concat(optimizer.name, " runs whole on every rank, as ", optimizer.why_whole,
                  ": each rank keeps all of its state, and ", format_bytes(2 * bytes),
                  " of fp32 weights and gradients during a step"));
  }
}

}  // namespace aliquot
