#include "params/collectives.h"

#include <c10/util/ScopeExit.h>

#include "internals/keys.h"
#include "memory/foreign_work.h"
#include "params/binding.h"

namespace aliquot {
namespace {

/// Null for a send or a receive, which only two of the group's ranks take part in.
const c10::IValue* group_of_collective(const OperatorCall& call) {
  const Arguments arguments = call.arguments();
  for (size_t i = 0; call.role == Role::kCollective && i < arguments.size(); ++i) {
    if (call.op.schema().arguments()[i].name() == "process_group") return &arguments[i];
  }
  return nullptr;
}

std::string collective_label(const OperatorCall& call) {
  return concat("torch.distributed's ", call.op.operator_name().name.substr(6));
}

}  // namespace

void announce_collective(const OperatorCall& call) {
  const c10::IValue* group = group_of_collective(call);
  const Unintercepted plain;
  for (const auto& binding : Binding::all()) binding->gradients().announce_clears();
  Group::announce_foreign(group != nullptr ? process_group_size(*group) : 0,
                          collective_label(call));
}

void run_collective(const OperatorCall& call) {
  // A back end may be built on other process groups, whose calls then belong to its own turn.
  thread_local bool in_turn = false;
  const auto run = [&] { call.op.redispatchBoxed(call.keys, &call.stack); };
  std::optional<at::DeviceType> accelerator;
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    if (!tensor.is_cpu() && !tensor.is_meta()) accelerator = tensor.device().type();
  });
  if (!accelerator || in_turn) return run();
  const c10::IValue* group = group_of_collective(call);
  if (group == nullptr) {
    expect_foreign_work();
    return run();
  }
  if (process_group_size(*group) == 1) return run();
  Group::launch_foreign(communicator_of(*group, *accelerator), collective_label(call), [&] {
    in_turn = true;
    const auto end = c10::make_scope_exit([] { in_turn = false; });
    run();
  });
}

}  // namespace aliquot
