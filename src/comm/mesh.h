// [Note: the mesh]
// A model's ranks form a Grid of pipeline x data x tensor ranks, like a DeviceMesh. The ranks with
// one pipeline rank and one tensor rank hold the same parameters: they are a *replicate group*.
// ZeRO shards state within a *shard group*. That is the whole replicate group, unless HSDP
// (`shard_within`) or local SGD divides it into several, each with a replica of the state. A shard
// group is known by its *leader*, the lowest of its job ranks. A *step group* has the ranks that
// hold one version of the whole model: the job, unless local SGD divides that into several.
#pragma once

#include "base/grid.h"
#include "comm/p2p.h"

namespace aliquot {

/// Collectives among the tensor-parallel ranks, for the thread that is running the model. They wait
/// for their result. `call` names the call site: ranks that are at different ones, or whose tensors
/// do not match, get an error. Tensors are on the model's device, and autograd sees nothing.
class TensorGroup {
 public:
  virtual ~TensorGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Gives a new tensor with the same bits on every rank: summed in rank order, in fp32 at least.
  virtual at::Tensor all_reduce(const at::Tensor& tensor, const std::string& call) = 0;
  /// Gives each rank's tensor, contiguous. Sizes may differ. This rank's may be a view of `tensor`.
  virtual std::vector<at::Tensor> all_gather(const at::Tensor& tensor, const std::string& call) = 0;
  virtual std::vector<std::string> all_gather(const std::string& text, const std::string& call) = 0;
};

/// The ranks that a model is prepared on.
struct Job {
  Group* group = nullptr;
  StorePtr store;
  /// Collective over these ranks. Makes a new back end, for a model that is not on a CPU.
  std::function<BackendPtr(const std::vector<int>& ranks)> device_backend;
};

/// Any set of the job's ranks that can have sync points, whether or not it has a Group of its own.
class Subgroup {
 public:
  using Gather =
      std::function<std::vector<std::string>(const std::string& call, const std::string& text)>;

  Subgroup(std::vector<int> ranks, int rank, Gather gather)
      : ranks_(std::move(ranks)), rank_(rank), gather_(std::move(gather)) {}
  explicit Subgroup(const Communicator& communicator);

  /// Job ranks, in ascending order.
  const std::vector<int>& ranks() const { return ranks_; }
  int rank() const { return rank_; }
  /// The index of a job rank in `ranks`.
  size_t place_of(int rank) const { return rank_among(ranks_, rank); }

  /// Collective: a sync point. Gives every rank's `value`, in the order of `ranks`.
  template <class T>
  std::vector<T> all_gather_object(const std::string& call, const T& value) const {
    return transformed(gather_(call, encode(value)), decode<T>);
  }

 private:
  std::vector<int> ranks_;
  int rank_;
  Gather gather_;
};

class ChunkedTransport;

/// One model's groups along each axis; see [Note: the mesh].
class Mesh {
 public:
  /// What the transports of P2P and of the tensor groups hold, and have moved.
  struct Usage {
    bool shared_memory = false;
    int64_t buffer_bytes = 0;
    Traffic traffic = {};
  };

  /// Collective. `may_share` allows shared memory. A flat mesh connects nothing and sends nothing.
  Mesh(const Job& job, const Communicator& world, Grid grid, at::Device device, bool may_share);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  const Grid& grid() const { return grid_; }
  Grid::Place place() const { return grid_.place(world_.rank()); }
  /// Whether a shard group has only a part of the model.
  bool splits_model() const { return grid_.pipeline_ranks() > 1 || grid_.tensor > 1; }
  /// Whether all ranks are one shard group.
  bool is_flat() const { return !splits_model() && grid_.shard_groups.empty(); }

  const Communicator& world() const { return world_; }
  /// This rank's shard group. In a flat mesh it is `world`.
  const Communicator& data() const { return data_; }
  /// Only for a mesh with several tensor-parallel ranks.
  TensorGroup& tensor() const { return *tensor_; }
  /// A flat mesh has no P2P.
  P2P& p2p() const { return *p2p_; }
  /// Tensor collectives over the whole job. A flat mesh has none.
  TensorGroup& world_collectives() const { return *world_collectives_; }
  /// Tensor collectives over the step group, for a mesh that splits the model.
  TensorGroup& step_collectives() const { return *step_collectives_; }

  /// Collective over the whole job. Gives every rank's `value`. Unlike a sync point of `world`, it
  /// lets the child groups' work go on without this rank, and waits for that work.
  template <class T>
  std::vector<T> all_gather_object(const std::string& call, const T& value) const {
    return job().all_gather_object(call, value);
  }
  void barrier(const std::string& call) const { all_gather_object(call, false); }

  /// Communicator::try_all_gather_object, over the whole job.
  std::vector<std::string> try_all_gather_object(const std::string& call,
                                                 const std::string& text) const;

  /// What all ranks of the step group run, on their training threads, when one interrupts them.
  void on_interrupt(std::function<void()> handler) const {
    step_.sequencer().on_interrupt(step_.model, std::move(handler));
  }
  /// Waits until the step group is at sync points, and runs a handler with it: another model's, if
  /// some rank interrupts for that with a lower `priority`.
  void interrupt(const std::string& call, const std::string& priority) const;
  /// Before this rank waits outside the engine: waits until no other has a reason to interrupt it.
  void allow_interrupts(const std::string& call) const;

  /// All ranks, with the sync points of `all_gather_object`. It must not outlive the mesh.
  Subgroup job() const { return with_children(world_); }
  /// This rank's step group, whose sync points are like the job's. It must not outlive the mesh.
  Subgroup step_group() const { return with_children(step_); }
  /// All ranks that have this pipeline rank. It must not outlive the mesh.
  Subgroup stage_group() const;
  /// This rank's replicate group. It must not outlive the mesh.
  Subgroup replicate_group() const;

  bool may_share_memory(const Communicator& communicator) const;
  /// Collective over `communicator`, one of this mesh's. Only before `end_preparing`.
  BackendPtr backend(const Job& job, const Communicator& communicator);
  /// Collective over `communicator`, and only before `end_preparing`. Tells a c10d transport of
  /// `capacity` about the hosts, and gives it shared memory within this host if that is allowed.
  /// Gives this rank's part of that memory, in bytes.
  int64_t set_hosts(const Communicator& communicator, Transport& transport, int64_t capacity);
  /// Lets go of the store.
  void end_preparing() { store_ = nullptr; }

  Usage usage() const;

 private:
  Subgroup with_children(const Communicator& parent) const;

  Grid grid_;
  Communicator world_;
  Communicator data_;
  Communicator step_;
  /// Each group once that has this rank and is smaller than the job.
  std::vector<Communicator> children_;
  std::shared_ptr<TensorGroup> tensor_;
  std::shared_ptr<TensorGroup> world_collectives_;
  std::shared_ptr<TensorGroup> step_collectives_;
  std::shared_ptr<P2P> p2p_;
  std::vector<std::shared_ptr<ChunkedTransport>> chunked_transports_;
  at::Device device_;
  bool may_share_;
  StorePtr store_;
  std::map<const Group*, int> intra_host_transports_;
};

}  // namespace aliquot
