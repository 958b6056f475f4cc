// [Note: groups]
// A Group owns the connections among some ranks, and their Sequencer. The *root* group has all
// ranks of the job, and a *job rank* is a rank's number there. Its *children* are the shard groups
// and the tensor-parallel groups. A Communicator is one model's handle on a Group, as a
// ProcessGroup is in torch.distributed.
#pragma once

#include "base/codec.h"
#include "base/home_process.h"
#include "base/hosts.h"
#include "base/transformed.h"
#include "comm/c10d.h"
#include "comm/sequencer.h"

namespace aliquot {

/// All models on the same ranks share one Group, so that work for one model can never wait behind a
/// sync point of another.
///
/// A group lives until the process ends: Gloo's threads do not survive static destruction. It does
/// not keep the store, whose old keys would mislead a process group made later on that port.
class Group {
 public:
  /// Collective. Control messages use Unix sockets if `local_allowed` and all ranks share a host.
  static Group& connect(const StorePtr& store, int rank, int size, bool local_allowed,
                        Seconds timeout);
  /// Leaves every group; see Sequencer::leave. With a `cause`, ends the job at once instead.
  static void leave_all(const std::optional<std::string>& cause);
  /// Enqueues a fence, as this rank is entering a collective of the user's over `size` ranks. A
  /// `size` of 0 means a send or a receive.
  static void announce_user_collective(int size, const std::string& label);
  /// Calls `launch`, which queues a collective of the user's on an accelerator: in a launch slot if
  /// the engine has NCCL communicators too. See [Note: launch order].
  static void launch_user_collective(const UserCommunicator& communicator, const std::string& label,
                                     const std::function<void()>& launch);

  int rank() const { return sequencer_.rank(); }
  int size() const { return sequencer_.size(); }
  const Hosts& hosts() const { return links_.hosts; }
  /// Whether all ranks are on one host, and have reached each other there by Unix sockets.
  bool one_host() const { return links_.one_host; }
  Sequencer& sequencer() { return sequencer_; }

  /// For the root group. Collective among `ranks` the first time. `store` is a fresh PrefixStore,
  /// which all ranks of the job have made together.
  Group& child(const StorePtr& store, const std::vector<int>& ranks, Sequencer::Worker worker,
               Seconds timeout);

  /// Collective the first time. The Gloo back end that carries CPU tensors.
  const BackendPtr& gloo(const StorePtr& store, Seconds timeout);
  /// Collective the first time for these `devices`, which are by rank. The back end that carries
  /// an accelerator's tensors, from `make`. It is aborted when the job is left.
  BackendPtr device_backend(const std::vector<c10::DeviceIndex>& devices, at::DeviceType type,
                            const std::function<BackendPtr()>& make, Seconds timeout);
  /// Gives the next model its service number. The model waits `timeout` for other ranks.
  int register_model(Seconds timeout);

 private:
  struct Links {
    Hosts hosts;
    bool one_host = false;
    bool local = false;
    /// Moved into the Sequencer.
    std::unique_ptr<ControlChannel> control;
  };

  static Links link(const StorePtr& store, int rank, const std::vector<int>& job_ranks,
                    bool local_allowed, Seconds timeout);
  Group(int rank, const std::vector<int>& job_ranks, Links links, Seconds timeout,
        Sequencer* job = nullptr, Sequencer::Worker worker = Sequencer::Worker::kOwn);
  /// The back ends of this group and of its children.
  std::vector<DeviceBackend> device_backends();

  HomeProcess process_;
  Links links_;
  Sequencer sequencer_;
  BackendPtr gloo_;
  Seconds timeout_;
  int models_ = 0;
  /// Guards `children_` and `device_backends_`. Only the thread that prepares adds to them.
  std::mutex mutex_;
  std::map<std::pair<std::vector<int>, Sequencer::Worker>, Group*> children_;
  std::map<std::vector<c10::DeviceIndex>, DeviceBackend> device_backends_;
};

/// One model's handle on a Group; see [Note: groups].
struct Communicator {
  Group* group = nullptr;
  int model = 0;
  Seconds timeout{};

  int rank() const { return group->rank(); }
  int size() const { return group->size(); }
  Sequencer& sequencer() const { return group->sequencer(); }
  const std::vector<int>& job_ranks() const { return sequencer().job_ranks(); }
  const Hosts& hosts() const { return group->hosts(); }
  int job_rank() const { return job_ranks()[rank()]; }

  void wait(const Sequencer::WorkHandle& handle, std::string_view what) const {
    sequencer().wait(handle, timeout, what);
  }

  /// Waits at a fence, and gives its payloads. It handles interrupts meanwhile; a fence that is one
  /// ends with its handler. The same fence is put to the groups `beside`, unless they are this one.
  std::vector<std::string> pass_fence(const Request& fence,
                                      std::span<const Communicator> beside = {}) const;

  /// Collective: a sync point. Waits until all ranks have made `call` and all work enqueued before
  /// it is done, and gives every rank's `value`.
  template <class T>
  std::vector<T> all_gather_object(const std::string& call, const T& value,
                                   RequestKind kind = RequestKind::kSyncPoint) const {
    return transformed(pass_fence({kind, model, call, encode(value)}), decode<T>);
  }

  /// An optional `all_gather_object`: gives nothing if the other ranks are doing something else.
  template <class T>
  std::vector<T> try_all_gather_object(const std::string& call, const T& value) const {
    return all_gather_object(call, value, RequestKind::kOptionalSyncPoint);
  }

  /// Collective; see SharedMemory::create.
  SharedMemory::Attempt share_memory(int64_t bytes, const std::string& call) const {
    return SharedMemory::create(
        rank(), size(), bytes,
        [&](const std::string& text) { return all_gather_object(call, text); }, timeout);
  }
};

}  // namespace aliquot
