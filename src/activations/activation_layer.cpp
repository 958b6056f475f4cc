#include "activations/activation_layer.h"

#include <c10/util/ScopeExit.h>

#include "activations/value.h"
#include "internals/raw_access.h"

namespace aliquot {
namespace {

thread_local bool inside_dropout = false;

void update_values(const at::Tensor& tensor, void (*action)(const at::Tensor&)) {
  if (!any_values() || !is_plain(tensor)) return;
  const HiddenFrom inside(Place::kActivations);
  const std::lock_guard lock(values_mutex());
  action(tensor);
}

}  // namespace

void ActivationLayer::run(Call& call, const Next& next) {
  follow_raw_accesses();
  if (call.info.precedes_set_data) {
    const HiddenFrom inside(place());
    before_set_data(call.arguments().front().toTensor());
    update_values(call.arguments().front().toTensor(), follow_object);
  }
  if (call.info.is_random && (call.name() == "aten::dropout" || call.name() == "aten::dropout_")) {
    const auto leave = c10::make_scope_exit(
        [outer = std::exchange(inside_dropout, true)] { inside_dropout = outer; });
    return next(call);
  }
  if (!call.is_primitive())
    return call.info.is_view && !call.info.is_composite ? next.ignore(call) : next(call);
  const HiddenFrom inside(place());
  const TrustedAccess by_the_kernel(call.info.declares_writes() ? call.arguments()
                                                                : ConstArguments());
  run_primitive(call, next);
}

bool ActivationLayer::in_dropout() {
  return inside_dropout;
}

void ActivationLayer::before_unseen_write(const at::Tensor& tensor) {
  update_values(tensor, part_with_value);
}

}  // namespace aliquot
