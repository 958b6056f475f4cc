// Makes the services of a Mesh. Each is retired when its handle goes. The ranks must meet between
// making one and using it.
#pragma once

#include "comm/carrier.h"
#include "comm/mesh.h"

namespace aliquot {

/// `carrier` is null for a group of one.
std::shared_ptr<TensorGroup> make_tensor_group(const Channel& channel,
                                               std::shared_ptr<Carrier> carrier);
std::shared_ptr<Courier> make_courier(const Channel& world, std::shared_ptr<Carrier> carrier);

/// Registers `service` as the channel's.
template <class Kind>
std::shared_ptr<Kind> enlist(const Channel& channel, const std::shared_ptr<Kind>& service) {
  channel.sequencer().add_service(channel.model, service);
  return {service.get(),
          [service, channel](Kind*) { channel.sequencer().retire_service(channel.model); }};
}

}  // namespace aliquot
