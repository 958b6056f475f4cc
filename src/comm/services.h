// Makes the services of a Mesh. Each is retired when its handle goes. The ranks must pass a sync
// point between making one and using it.
#pragma once

#include "comm/carrier.h"
#include "comm/mesh.h"

namespace aliquot {

/// `chunked` is null for a group of one.
std::shared_ptr<TensorGroup> make_tensor_group(const Channel& channel,
                                               std::shared_ptr<ChunkedTransport> chunked);
std::shared_ptr<Courier> make_p2p(const Channel& world, std::shared_ptr<ChunkedTransport> chunked);

/// Registers `service` under the communicator's model number, for as long as the result lives.
template <class Kind>
std::shared_ptr<Kind> enlist(const Channel& channel, const std::shared_ptr<Kind>& service) {
  channel.sequencer().add_service(channel.model, service);
  return {service.get(),
          [service, channel](Kind*) { channel.sequencer().retire_service(channel.model); }};
}

}  // namespace aliquot
