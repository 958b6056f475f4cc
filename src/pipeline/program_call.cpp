#include "pipeline/program_call.h"

#include "base/sizes.h"
#include "internals/backward.h"

namespace aliquot {

ProgramCall::ProgramCall(const Call& call) : name(call.name()), generator(call.generator()) {
  if (in_backward()) refuse_to_split(kBackwardInside);
  if (call.info.communicates()) {
    refuse_to_split("it calls torch.distributed's ", name.substr(name.find("::") + 2),
                    ", which only some stages would reach; call that outside loss_fn");
  }
  // The other tensor only says what to convert to.
  const bool first_alone =
      name == "aten::to" || (call.info.role == Role::kNoData && name.ends_with("_as"));
  const bool reads = call.info.reads_data();
  converts = first_alone || (call.info.is_view && call.info.is_composite && reads);
  dataless = !converts && !generator && (!reads || call.info.is_view);
  if (dataless || !(reads || converts)) return;

  for (const auto& each : call.operands()) {
    if (!first_alone || each.position == 0) operands.push_back({each.tensor, each.is_written()});
  }
}

bool travels_inline(const at::Tensor& tensor) {
  constexpr int64_t kInlineBytes = 4 * kKiB;
  return tensor.is_cpu() && c10::isIntegralType(tensor.scalar_type(), true) &&
         std::cmp_less_equal(tensor.storage().nbytes(), kInlineBytes);
}

}  // namespace aliquot
