#include "pipeline/program_call.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>

#include "base/sizes.h"
#include "dispatch/effects.h"

namespace aliquot {
namespace {

constexpr int64_t kInlineBytes = 4 * kKiB;

}  // namespace

ProgramCall::ProgramCall(const OperatorCall& call)
    : name(call.op.operator_name().name), generator(generator_of(call.op, call.arguments())) {
  if (communicates(call.role)) {
    refuse_to_split("it calls torch.distributed's ", name.substr(name.find("::") + 2),
                    ", which only some stages would reach; call that outside loss_fn");
  }
  const c10::FunctionSchema& schema = call.op.schema();
  // The other tensor only says what to convert to.
  const bool first_alone =
      name == "aten::to" || (call.role == Role::kNoData && name.ends_with("_as"));
  const bool composite =
      call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  converts = first_alone || (gives_view(schema) && composite && call.role != Role::kNoData);
  const bool reads = call.role != Role::kNoData && call.role != Role::kSeed;
  dataless = !converts && !generator && (!reads || gives_view(schema));
  if (dataless || !(reads || converts)) return;

  for_each_tensor(call.arguments(), [&](size_t position, const at::Tensor& tensor) {
    if (first_alone && position > 0) return;
    operands.push_back({tensor, writes_argument(schema, position) ||
                                    is_updated_statistic(schema, call.arguments(), position)});
  });
}

uint64_t current_region() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (!hooks.empty()) {
    const c10::SafePyObject& pack = hooks.top().first;
    return reinterpret_cast<uintptr_t>(pack.ptr(&pack.pyinterpreter()));
  }
  // Only a Function's forward turns off both kinds of gradient, and it makes no node meanwhile.
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool in_function =
      !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
  return in_function ? at::sequence_number::peek() + 1 : 0;
}

bool travels_inline(const at::Tensor& tensor) {
  return tensor.is_cpu() && c10::isIntegralType(tensor.scalar_type(), true) &&
         std::cmp_less_equal(tensor.storage().nbytes(), kInlineBytes);
}

void run_below(const OperatorCall& call, Diversion* below) {
  const Diverted diverted(below);
  call.op.callBoxed(call.stack);
}

}  // namespace aliquot
