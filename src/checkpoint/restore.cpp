#include "checkpoint/restore.h"

#include "base/transformed.h"

namespace aliquot {

std::vector<Range> ranges_to_restore(const ShardStore& store, int parameter, const Shape& order,
                                     const Source& source) {
  if (order != source.type.order) return {{0, source.type.count()}};
  const Layout::Parameter& entry = store.layout().parameters()[parameter];
  return transformed(entry.spans, [&](int span) {
    return store.held(store.policy().optimizer, span).shifted(-entry.range.begin);
  });
}

void restore(ShardStore& store, StateKind state_kind, int parameter, const Shape& order,
             const Source& source, const Scratch& scratch) {
  const Layout::Parameter& entry = store.layout().parameters()[parameter];
  const bool wide =
      state_kind == StateKind::kWeights && store.has(StateKind::kWeightsLowBits, entry.unit);
  const at::ScalarType type = scalar_type(source.type.dtype, source.name);
  const bool direct = !wide && !store.is_coded(state_kind) && store.device().is_cpu() &&
                      type == store.type(state_kind, entry.unit);
  std::optional<Source> ordered;

  for (const int span : entry.spans) {
    const Range held = store.held(store.policy().optimizer, span);
    for (const Range range : source.chunks(held)) {
      if (!ordered) ordered = source.in_order(order);
      Lease lease =
          store.lease(state_kind, wide, store.layout().spans()[span].bucket, range, Access::kWrite);
      const Values target = lease.values();
      const Range in_parameter = range.shifted(-entry.range.begin);
      if (direct) {
        ordered->read(in_parameter, target.stored.data_ptr());
      } else {
        assign(target,
               store.coded(state_kind, ordered->chunk(in_parameter, scratch)).to(store.device()));
        if (wide && type != at::kFloat) trim_heap_after(range.size() * 4);  // It was widened.
      }
    }
  }
}

void share_restored_weights(Shards& shards) {
  const Policy& policy = shards.store().policy();
  if (policy.weights != Placement::kWhole || policy.optimizer == Placement::kWhole) return;
  for (int unit = 0; unit < std::ssize(shards.layout().units()); ++unit) {
    if (policy.weights_of(shards.layout().units()[unit]) == Placement::kWhole)
      shards.all_gather(StateKind::kWeights, StateKind::kWeights, unit);
  }
}

}  // namespace aliquot
