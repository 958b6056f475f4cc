// [Note: groups]
// A Group owns the connections among some ranks, and their Sequencer. The *root* group has all
// ranks of the job, and a *job rank* is a rank's number there. Its *children* are the groups along
// the meshes' axes. A Communicator is one model's handle on a Group, as a
// ProcessGroup is in torch.distributed.
#pragma once

#include "base/home_process.h"
#include "base/hosts.h"
#include "comm/c10d.h"
#include "comm/launch_order.h"
#include "comm/mailbox.h"
#include "comm/watchdog.h"

namespace aliquot {

/// A short name, for a store's keys.
std::string name_of_ranks(const std::vector<int>& ranks);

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

  Group& root() { return root_; }

  // For the root group. `store` is a fresh PrefixStore, which all ranks of the job have made
  // together.
  /// Collective among `ranks` the first time.
  Group& child(const StorePtr& store, const std::vector<int>& ranks, Seconds timeout);
  /// Collective the first time.
  void connect_mailbox(const StorePtr& store, Seconds timeout);
  Mailbox& mailbox() { return *mailbox_; }
  LaunchOrder& launch_order() { return launch_order_; }
  Watchdog& watchdog() { return watchdog_; }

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
    /// Whether all ranks allow Unix sockets.
    bool local = false;
    bool one_host = false;
    /// Moved into the Sequencer.
    std::unique_ptr<Channel> control = nullptr;
  };

  /// Fills in the rest of `links`.
  static Links link(Links links, const StorePtr& store, int rank, const std::vector<int>& job_ranks,
                    Seconds timeout);
  Group(int rank, const std::vector<int>& job_ranks, Links links, Seconds timeout,
        Group* root = nullptr);
  /// The back ends of this group and of its children.
  std::vector<DeviceBackend> device_backends();
  /// Gives none after the first time, as a back end is aborted once.
  std::vector<DeviceBackend> backends_to_abort();

  HomeProcess process_;
  Group& root_;
  Links links_;
  Sequencer sequencer_;
  BackendPtr gloo_;
  Seconds timeout_;
  int models_ = 0;
  /// Guards `children_` and `device_backends_`. Only the thread that prepares adds to them.
  std::mutex mutex_;
  std::map<std::vector<int>, Group*> children_;
  std::map<std::vector<c10::DeviceIndex>, DeviceBackend> device_backends_;
  std::atomic<bool> aborted_ = false;
  std::unique_ptr<Mailbox> mailbox_;
  LaunchOrder launch_order_;
  Watchdog watchdog_{sequencer_, [this] { abort_backends(backends_to_abort()); }};
};

}  // namespace aliquot
