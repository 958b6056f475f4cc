#pragma once

#include "comm/launcher.h"

namespace aliquot {

/// This rank's group along some dimensions of a Mesh, like a slice of a DeviceMesh: its sync
/// points, and its collectives on dense tensors of the model's device. Those are for the thread
/// that is running the model; autograd and the engine's layers see nothing of them. See
/// Launcher::launch.
class Axis : public Communicator {
 public:
  /// Without a `launcher` it has sync points alone.
  Axis(Communicator communicator, std::shared_ptr<Launcher> launcher)
      : Communicator(std::move(communicator)), launcher_(std::move(launcher)) {}

  /// Gives a new tensor, with the same bits on every rank.
  at::Tensor all_reduce(const at::Tensor& tensor, const std::string& call) const;
  /// As `all_reduce`; see Launcher::start. Sets `end`, which must come before any use of the
  /// result.
  at::Tensor start_all_reduce(const at::Tensor& tensor, const std::string& call, Await& end) const;
  /// Gives each rank's tensor, contiguous. `shapes` has theirs, by rank.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor,
                                     const std::vector<std::vector<int64_t>>& shapes,
                                     const std::string& call) const;
  /// For ranks that do not know each other's shapes, and first exchange them at a sync point.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor, const std::string& call) const;
  /// Gives the root's tensor, contiguous. The other ranks' give only its shape and dtype.
  at::Tensor broadcast(const at::Tensor& tensor, int root, const std::string& call) const;
  /// Starts an all-to-all; see Launcher::start. All ranks give the same `description`.
  Await start_all_to_all(const AllToAll& parts, const std::string& call,
                         const std::string& description) const;
  /// Sends and receives; see Launcher::send_and_receive. Tensors are contiguous.
  StreamPoint send_and_receive(std::vector<PeerTensor> sends,
                               std::vector<PeerTensor> receives) const;

 private:
  std::vector<at::Tensor> gather(const at::Tensor& tensor, const std::vector<TensorHeader>& headers,
                                 const std::string& call) const;

  std::shared_ptr<Launcher> launcher_;
};

}  // namespace aliquot
