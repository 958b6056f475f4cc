// Makes the services of a Mesh. Each is retired when its handle goes. The ranks must pass a sync
// point between making one and using it.
#pragma once

#include "comm/chunked_transport.h"
#include "comm/mesh.h"

namespace aliquot {

std::shared_ptr<TensorGroup> make_tensor_group(const Communicator& communicator,
                                               std::shared_ptr<ChunkedTransport> chunked);
std::shared_ptr<P2P> make_p2p(const Communicator& world, std::shared_ptr<ChunkedTransport> chunked);

/// Registers `service` under the communicator's model number, for as long as the result lives.
template <class Kind>
std::shared_ptr<Kind> register_service(const Communicator& communicator,
                                       const std::shared_ptr<Kind>& service) {
  communicator.sequencer().add_service(communicator.model, service);
  return {service.get(), [service, communicator](Kind*) {
            communicator.sequencer().retire_service(communicator.model);
          }};
}

}  // namespace aliquot
