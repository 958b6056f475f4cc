// [Note: the mesh]
// A model's ranks form a Grid with named dimensions, like a DeviceMesh: replicate, shard, pipeline
// and tensor. An Axis is this rank's group along some of them. The context and expert axes are
// groups of neighbours among the data-parallel ranks.
//
// The ranks with one pipeline rank and one tensor rank hold the same parameters: they are a
// *replicate group* (kDataDims). ZeRO shards state within a *shard group*. That is the whole
// replicate group, unless HSDP (`shard_within`) or local SGD divides it into several, each with a
// replica of the state. A shard group is known by its *leader*, the lowest of its job ranks. A
// *step group* has the ranks that hold one version of the whole model: the job, unless local SGD
// divides that into several.
#pragma once

#include "base/grid.h"
#include "comm/p2p.h"

namespace aliquot {

/// The ranks that a model is prepared on.
struct Job {
  Group* group = nullptr;
  StorePtr store;
  /// For a model that is not on a CPU.
  BackendMaker device_backend;
};

/// One model's axes; see [Note: the mesh].
class Mesh {
 public:
  /// What the axes' transports and P2P hold, and have moved.
  struct Usage {
    bool shared_memory = false;
    int64_t buffer_bytes = 0;
    Traffic traffic = {};
  };

  /// Collective. `may_share` allows shared memory. Beside the axes that every model on the grid
  /// needs, it has `more`, with sync points alone. A flat mesh connects nothing and sends nothing.
  Mesh(const Job& job, Communicator world, Grid grid, const std::vector<Dims>& more,
       at::Device device, bool may_share);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  const Grid& grid() const { return grid_; }
  at::Device device() const { return device_; }
  Grid::Place place() const { return place_; }
  /// Whether a shard group has only a part of the model.
  bool splits_model() const { return grid_.pipeline_ranks() > 1 || grid_.tensor > 1; }
  /// Whether some ranks compute each pass together, so that none can give one up alone.
  bool shares_passes() const { return splits_model() || grid_.context > 1 || grid_.experts > 1; }
  /// Whether all ranks are one shard group, and it is the only axis.
  bool is_flat() const { return !shares_passes() && grid_.shard_groups.empty(); }

  /// Null unless the mesh has that axis.
  const Axis* find(Dims dims) const;
  /// A sync point of an axis lets the work of the axes within it go on, and waits for that work.
  const Axis& operator[](Dims dims) const { return axes_.at(dims); }
  /// All ranks. It has collectives on tensors unless the mesh is flat.
  const Axis& job() const { return (*this)[kAllDims]; }
  /// It has collectives on tensors if the mesh splits the model.
  const Axis& step_group() const { return (*this)[grid_.step_dims()]; }
  /// This rank's shard group, whose collectives on tensors are its Shards'.
  const Axis& data() const { return (*this)[Dims::kShard]; }
  /// Only for a mesh with several tensor-parallel ranks.
  const Axis& tensor() const { return (*this)[Dims::kTensor]; }
  /// All ranks, with fences that leave the other axes alone.
  const Communicator& world() const { return world_; }
  /// A flat mesh has no P2P.
  P2P& p2p() const { return *p2p_; }

  /// Communicator::try_all_gather_object, over the whole job.
  std::vector<std::string> try_all_gather_object(const std::string& call,
                                                 const std::string& text) const;

  /// What all ranks of the step group run, on their training threads, when one interrupts them.
  void on_interrupt(std::function<void()> handler) const {
    step_group().sequencer().on_interrupt(world_.model, std::move(handler));
  }
  /// Waits until the step group is at sync points, and runs a handler with it: another model's, if
  /// some rank interrupts for that with a lower `priority`.
  void interrupt(const std::string& call, const std::string& priority) const {
    step_group().pass_fence({RequestKind::kInterrupt, world_.model, call, priority});
  }
  /// Before this rank waits outside the engine: waits until no other has a reason to interrupt it.
  void allow_interrupts(const std::string& call) const {
    step_group().pass_fence({RequestKind::kOptionalSyncPoint, world_.model, call});
  }

  bool may_share_memory(const Communicator& communicator) const;
  /// Collective over `communicator`, one of this mesh's, and only before `end_preparing`. Connects
  /// by Gloo or by the accelerator's back end. On several hosts, ranks share memory within each if
  /// that is allowed; `shared_bytes` is set to this rank's part of it.
  std::unique_ptr<PairwiseTransport> connect(const Job& job, const Communicator& communicator,
                                             TransportBuffers buffers, int64_t& shared_bytes);
  /// Lets go of the store.
  void end_preparing() { store_ = nullptr; }

  Usage usage() const;

 private:
  /// The axes that the grid needs, and whether each has collectives on tensors.
  std::map<Dims, bool> needed_axes() const;
  bool lies_within(Dims inner, Dims outer) const;
  std::shared_ptr<Launcher> make_launcher(const Job& job, Group& group);
  /// Null if this host's ranks share no memory.
  std::unique_ptr<Transport> connect_host(const Communicator& communicator, int64_t capacity);
  void after_sync_point(const Axis& axis, const std::string& call);

  const Grid grid_;
  const Communicator world_;
  const Grid::Place place_ = grid_.place(world_.rank());
  const at::Device device_;
  const bool may_share_;
  StorePtr store_;
  std::map<Dims, Axis> axes_;
  std::map<const Group*, std::shared_ptr<Launcher>> launchers_;
  std::unique_ptr<P2P> p2p_;
  /// Without the traffic.
  Usage buffers_;
  std::map<const Group*, int> intra_host_transports_;
  std::shared_ptr<void> launching_directly_;
};

}  // namespace aliquot
