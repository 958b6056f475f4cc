#include "graph/collectives.h"

#include "graph/binding.h"
#include "graph/intercept.h"
#include "memory/foreign_work.h"

namespace aliquot {
namespace {

struct Participation {
  /// Of its group, or 0 if that is not known.
  int size = 0;
  bool asynchronous = true;
};

Participation participation_in(const OperatorCall& call) {
  Participation found;
  const Arguments arguments = call.arguments();
  for (size_t i = 0; call.role == Role::kCollective && i < arguments.size(); ++i) {
    const std::string& name = call.op.schema().arguments()[i].name();
    if (name == "process_group") found.size = process_group_size(arguments[i]);
    if (name == "async_op") found.asynchronous = arguments[i].toBool();
  }
  return found;
}

}  // namespace

void announce_collective(const OperatorCall& call) {
  const int size = participation_in(call).size;
  const Unintercepted plain;
  for (const auto& binding : Binding::all()) binding->gradients().announce_clears();
  Group::announce_foreign(size,
                          concat("torch.distributed's ", call.op.operator_name().name.substr(6)));
}

void run_collective(const OperatorCall& call) {
  const Participation part = participation_in(call);
  std::vector<c10::Device> devices;
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    if (part.size != 1 && !tensor.is_cpu() && !tensor.is_meta()) devices.push_back(tensor.device());
  });
  const auto expect = [&] {
    for (const c10::Device device : devices) expect_foreign_work(device, part.asynchronous);
  };
  // Twice, since any work of the engine's that comes before it is queued takes it for done.
  expect();
  call.op.redispatchBoxed(call.keys, &call.stack);
  expect();
}

}  // namespace aliquot
