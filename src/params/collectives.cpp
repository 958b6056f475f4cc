#include "params/collectives.h"

#include "graph/operands.h"
#include "internals/keys.h"
#include "memory/user_p2p.h"
#include "params/sharded_params.h"

namespace aliquot {
namespace {

/// The call's process group. Null for a send or a receive, which only two ranks take part in.
const c10::IValue* group_of_collective(const Call& call) {
  const c10::IValue& group = named_argument(call, "process_group");
  return call.info.role == Role::kCollective && !group.isNone() ? &group : nullptr;
}

class AnnounceCollectiveLayer final : public Layer {
 public:
  AnnounceCollectiveLayer() : Layer(Place::kAnnounceCollective, Interest::kWritesAndDescriptors) {}

  void run(Call& call, const Next& next) override {
    if (call.info.communicates()) {
      const c10::IValue* group = group_of_collective(call);
      const Unintercepted plain;
      for (const auto& params : ShardedParams::all()) params->gradients().announce_clears();
      Group::announce_user_collective(group != nullptr ? process_group_size(*group) : 0,
                                      collective_label(call));
    }
    next.ignore(call);
  }
};

class LaunchCollectiveLayer final : public Layer {
 public:
  LaunchCollectiveLayer() : Layer(Place::kLaunchCollective, Interest::kWritesAndDescriptors) {}

  void run(Call& call, const Next& next) override {
    if (!call.info.communicates()) return next.ignore(call);
    std::optional<at::DeviceType> accelerator;
    for (const Operand& each : call.operands()) {
      if (!each.tensor.is_cpu() && !each.tensor.is_meta())
        accelerator = each.tensor.device().type();
    }
    const c10::IValue* group = group_of_collective(call);
    if (accelerator && group == nullptr) user_p2p_pending = true;
    if (!accelerator || group == nullptr || process_group_size(*group) == 1) return next(call);
    // A back end may be built on other process groups, whose calls then belong to this launch.
    Group::launch_user_collective(communicator_of(*group, *accelerator), collective_label(call),
                                  [&] { next.opaque(call); });
  }
};

}  // namespace

std::string collective_label(const Call& call) {
  return concat("torch.distributed's ", call.name().substr(6));
}

void intercept_user_collectives() {
  [[maybe_unused]] static const auto* const kInstalled =
      new std::array{InstalledLayer(process_layer<AnnounceCollectiveLayer>()),
                     InstalledLayer(process_layer<LaunchCollectiveLayer>())};
}

}  // namespace aliquot
