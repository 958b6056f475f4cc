// What the engine takes from c10d: a store to rendezvous at, and back ends to send through.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

#include "base/launch.h"
#include "comm/channel.h"
#include "comm/transport.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace aliquot {

// Holding these by shared_ptr keeps c10d's headers out of every file that only passes them on.
using StorePtr = std::shared_ptr<c10d::Store>;
using BackendPtr = std::shared_ptr<c10d::Backend>;

template <class T>
std::shared_ptr<T> to_shared(c10::intrusive_ptr<T> pointer) {
  T* raw = pointer.get();
  return {raw, [owner = std::move(pointer)](T*) {}};
}

/// Collective. Opens the launcher's store and waits for all ranks, naming those that do not come.
StorePtr open_store(const Launch& launch, Seconds timeout);

/// Collective. A PrefixStore that nothing else uses, if all ranks call this in the same order.
StorePtr fresh_prefix_store(const StorePtr& store);
StorePtr prefix_store(const StorePtr& store, const std::string& prefix);

/// An all-gather through a store that it alone uses. Errors say that it was for `what`, and call
/// the ranks by `job_ranks` if they are not the whole job.
AllGather store_all_gather(StorePtr store, int rank, int size, Seconds timeout, std::string what,
                           std::vector<int> job_ranks = {});

/// Whether all pairs of ranks connect at the start, or each only when it first talks.
enum class Connections : uint8_t { kAll, kLazy };

/// Collective. A Gloo back end with connections of its own.
BackendPtr connect_gloo(const StorePtr& store, int rank, int size, Seconds timeout,
                        Connections connections = Connections::kAll);

/// Whether a channel tells its listener of a rank that has gone. That takes a thread for each peer,
/// so it is for a few peers, and connects to no other rank.
enum class Closures : uint8_t { kReported, kIgnored };

/// Collective. A channel between hosts, on a Gloo back end whose sockets no child process shares.
/// `peers` are in ascending order, and must each list this rank too.
std::unique_ptr<Channel> make_gloo_channel(const StorePtr& store, int rank, int size,
                                           const std::vector<int>& peers, Closures closures,
                                           Seconds timeout);

/// A back end for an accelerator, which torch.distributed does not list and so never shuts down.
struct DeviceBackend {
  BackendPtr backend;
  at::Device device;
};

/// Collective over these job ranks. Makes a new back end for an accelerator.
using BackendMaker = std::function<BackendPtr(const std::vector<int>& ranks, Seconds timeout)>;
/// The one that a C++ program has given to `register_backend`. Throws if it has given none.
BackendMaker registered_backend(const StorePtr& store, int job_rank, at::Device device);

/// Collective. Makes the communicator now, and not in the first transfer.
void connect_backend(const DeviceBackend& which);
/// Ends the back ends' transfers and watchdogs, without waiting for other ranks.
void abort_backends(const std::vector<DeviceBackend>& all);

/// Errors call the ranks by `job_ranks`. One rank needs no `backend`.
std::unique_ptr<PairwiseTransport> make_gloo_transport(BackendPtr backend, TransportBuffers buffers,
                                                       Alarm& alarm, std::vector<int> job_ranks);
/// NCCL's own collectives, or those of another accelerator's back end. Each orders the current
/// stream, and none blocks the thread.
std::unique_ptr<PairwiseTransport> make_device_transport(BackendPtr backend,
                                                         TransportBuffers buffers);

/// `group` is the process group that an operator of torch.distributed was given.
int process_group_size(const c10::IValue& group);
/// If `result` of such an operator is its Work, waits for that.
void wait_for_work(const c10::IValue& result);

/// The back end that one of the user's process groups has for one type of device.
struct UserCommunicator {
  /// Equal on the group's ranks, and different from any other group's.
  std::string name;
  int size = 0;
  Seconds timeout{};
};
UserCommunicator communicator_of(const c10::IValue& group, at::DeviceType type);

/// Gloo closes every connection when a wait times out, so the Sequencer keeps the time instead.
inline constexpr std::chrono::hours kGlooForever{24 * 365};

}  // namespace aliquot
