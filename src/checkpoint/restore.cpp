#include "checkpoint/restore.h"

namespace aliquot {

std::vector<Range> ranges_to_restore(const Store& store, int parameter, const Shape& order,
                                     const Source& source) {
  if (order != source.type.order) return {{0, source.type.count()}};
  const Layout::Parameter& entry = store.layout().parameters()[parameter];
  std::vector<Range> ranges;
  ranges.reserve(entry.spans.size());
  for (const int span : entry.spans) {
    ranges.push_back(store.held(store.policy().optimizer, span).shifted(-entry.range.begin));
  }
  return ranges;
}

void restore(Store& store, Plane plane, int parameter, const Shape& order, const Source& source,
             const Scratch& scratch) {
  const Layout::Parameter& entry = store.layout().parameters()[parameter];
  const bool wide = plane == Plane::kWeights && store.has(Plane::kWeightsRest, entry.unit);
  const at::ScalarType type = scalar_type(source.type.dtype, source.name);
  const bool direct = !wide && !store.is_coded(plane) && store.device().is_cpu() &&
                      type == store.type(plane, entry.unit);
  std::optional<Source> ordered;

  for (const int span : entry.spans) {
    const Range held = store.held(store.policy().optimizer, span);
    for (const Range range : source.chunks(held)) {
      if (!ordered) ordered = source.in_order(order);
      Lease lease =
          store.lease(plane, wide, store.layout().spans()[span].bucket, range, Access::kWrite);
      const Values target = lease.values();
      const Range in_parameter = range.shifted(-entry.range.begin);
      if (direct) {
        ordered->read(in_parameter, target.narrow.data_ptr());
      } else {
        assign(target,
               store.coded(plane, ordered->chunk(in_parameter, scratch)).to(store.device()));
        if (wide && type != at::kFloat) trim_heap_after(range.size() * 4);  // It was widened.
      }
    }
  }
}

void share_restored_weights(Shards& shards) {
  const Policy& policy = shards.store().policy();
  if (policy.weights != Placement::kWhole || policy.optimizer == Placement::kWhole) return;
  for (int unit = 0; unit < std::ssize(shards.layout().units()); ++unit) {
    shards.all_gather(Plane::kWeights, Plane::kWeights, unit);
  }
}

}  // namespace aliquot
