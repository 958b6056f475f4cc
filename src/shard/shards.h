#pragma once

#include "comm/mesh.h"
#include "memory/phase.h"
#include "memory/user_p2p.h"
#include "shard/all_gatherer.h"
#include "shard/local_shard.h"
#include "shard/reducer.h"
#include "solver/memory.h"

namespace aliquot {

/// Seconds that the training thread spends in the engine.
struct PhaseTimes {
  PhaseTotal gather{"gather"};
  PhaseTotal reduce{"reduce"};
  PhaseTotal wait{"wait"};
  PhaseTotal update{"update", Activity::kUpdate};
};

/// One model's state across a shard group: this rank's ShardStore, and the collectives that reach
/// the other ranks'. "Collective" here means over the shard group. `serve` runs on the worker; the
/// other methods are for the training thread unless they say otherwise.
///
/// On an accelerator the worker has a stream of its own, and a Work is done once it is queued
/// there. Waits and sync points order the two streams, and no thread waits for the device.
class Shards final : public Service {
 public:
  /// The shard group is the mesh's axis `dims`. `folder` is the disk tier's.
  Shards(std::shared_ptr<Mesh> mesh, Dims dims, std::vector<LocalShard> local_shards, Layout layout,
         Policy policy, at::Device device, const std::optional<std::filesystem::path>& folder);
  ~Shards() override;

  /// Collective. Connects the ranks by shared memory, or gives the reason why it cannot.
  std::optional<std::string> use_shared_memory();
  /// Collective. Connects the ranks by c10d, if shared memory is not used.
  void use_c10d(const Job& job);

  /// Collective; see ShardStore::relocate. Sharded weights that come into memory exist once if the
  /// ranks share memory. A failure on the way ends the job.
  void relocate(Locations locations, const std::string& call);

  const Mesh& mesh() const { return *mesh_; }
  /// The shard group.
  const Communicator& communicator() const { return communicator_; }
  const LocalShard& local_shard(int parameter) const { return local_shards_[parameter]; }
  const Layout& layout() const { return store_.layout(); }
  ShardStore& store() { return store_; }
  Reducer& reducer() { return reducer_; }
  Traffic traffic() const { return transport_->traffic() + through_host_.total(); }
  /// Whether the ranks of this host share memory, though the group is on several hosts.
  bool has_intra_host_transport() const { return has_intra_host_transport_; }
  RankSetting setting() const { return {!store_.device().is_cpu(), shared_memory_, buffer_bytes_}; }
  PhaseTimes& times() { return times_; }

  /// Waits for a handle that this class gave. The current stream may then use its tensors.
  void wait(const Sequencer::WorkHandle& handle, std::string_view what) const;
  /// Orders the current stream after a handle that this class gave, and that is done.
  static void follow(const Sequencer::WorkHandle& handle);

  /// Enqueues gradients for a round. They must live, unchanged, until the handle is waited for.
  Sequencer::WorkHandle contribute(const Contribution& contribution,
                                   std::vector<at::Tensor> gradients);

  /// Starts to all-gather a unit's weights to compute with, quantized if the policy says so. It is
  /// one-sided: the other ranks need not call anything.
  Sequencer::WorkHandle start_fetch(int unit, at::Tensor into);
  /// Invalidates the host copy. All ranks must call it once weights have changed, before any fetch.
  void weights_changed() { ++version_; }
  /// Reads any state buffer, one-sided and never quantized, and waits for it. Gives a view where
  /// the buffer is neither sharded nor offloaded.
  at::Tensor read(StateKind state_kind, int unit, Range range);
  /// A parameter's whole, flat weights, with their low bits if they have any.
  Values read_weights(int parameter);
  /// Inside a step, once the gradients are reduced and, if the optimizer is not sharded,
  /// all-gathered. The piece's gradient is these values times its Reducer::Sum's factor.
  Lease lease_gradients(const ShardStore::Piece& piece, at::Device where) const;

  /// Collective, with only such calls since a sync point. Fills the unsharded buffer `to` with
  /// every rank's slices of `from`, and is done by the next sync point.
  Sequencer::WorkHandle all_gather(StateKind from, StateKind to, int unit);
  /// As `all_gather`, for a unit's unsharded weights. Until the next sync point, whatever uses them
  /// but `read` must first call `await_weights`, which is thread-safe.
  void all_gather_weights(int unit);
  void await_weights(int unit);
  /// Collective, straight after a sync point. `tensor` is contiguous, on the device.
  void broadcast(const at::Tensor& tensor, int root);
  /// Collective, straight after a sync point. Runs `body` on the worker, where it may use
  /// `gatherer` and `transport`, and waits for that; errors say `what` was awaited.
  void run_together(std::string_view what, std::function<void()> body);

  // The sync points of Communicator, over the shard group or over `ranks` that include it. What any
  // rank has written to its state before one is then there for the others to read.
  template <class T>
  auto all_gather_distinct(const Communicator& ranks, const std::string& call, const T& value) {
    return between_streams(ranks, [&] { return ranks.all_gather_distinct(call, value); });
  }
  template <class T>
  std::vector<T> all_gather_object(const Communicator& ranks, const std::string& call,
                                   const T& value) {
    return by_rank(all_gather_distinct(ranks, call, value));
  }
  template <class T>
  std::vector<T> all_gather_object(const std::string& call, const T& value) {
    return all_gather_object(communicator_, call, value);
  }
  template <class T>
  std::vector<T> world_all_gather_object(const std::string& call, const T& value) {
    return all_gather_object(mesh_->job(), call, value);
  }
  template <class T>
  std::vector<T> try_all_gather_object(const std::string& call, const T& value) {
    return between_streams(communicator_,
                           [&] { return communicator_.try_all_gather_object(call, value); });
  }
  /// There must be a term.
  std::vector<double> all_reduce_numbers(const Communicator& ranks, const std::string& call,
                                         const std::vector<double>& terms) {
    return between_streams(ranks, [&] { return ranks.all_reduce_numbers(call, terms); });
  }
  void barrier(const Communicator& ranks, const std::string& call) {
    all_gather_distinct(ranks, call, false);
  }
  void barrier(const std::string& call) { barrier(communicator_, call); }
  void world_barrier(const std::string& call) { barrier(mesh_->job(), call); }

  void serve(std::span<const Request> requests, const std::any& attachment) override;
  /// Enqueues a request, of any service of the group's, whose work may use the transport.
  Sequencer::WorkHandle submit(Request request, bool unordered, std::any attachment);
  /// On the worker, for another service's `requests`. Runs `body` after `ready`, unless that is
  /// null, and returns once the device is done.
  void work(std::span<const Request> requests, const StreamPoint* ready,
            const std::function<void()>& body);
  /// Only inside `work`. Runs a reduction round; the requests' payloads are Contributions.
  void reduce(std::span<const Request> requests) { reducer_.reduce(requests, {}, *scatterer_); }
  /// `hook` runs on the worker after each round of `contribute`, when the transport is free again.
  void after_rounds(std::function<void()> hook) { after_round_ = std::move(hook); }
  /// Only inside `work`, `run_together`, or the hook of `after_rounds`.
  AllGatherer& gatherer() { return *gatherer_; }
  Transport& transport() { return *proxy_->transport; }

 private:
  struct Attachment {
    StreamPoint ready;
    std::vector<at::Tensor> tensors;
    std::function<void()> body = nullptr;
    /// The worker sets it.
    std::shared_ptr<StreamPoint> done = std::make_shared<StreamPoint>(at::kCPU);
  };

  /// `sync_point` gives nothing if the ranks did not meet.
  template <class SyncPoint>
  std::invoke_result_t<SyncPoint> between_streams(const Communicator& ranks,
                                                  const SyncPoint& sync_point) {
    const Stopwatch watch(times_.wait);
    if (stream_) point_past_user_p2p(store_.device()).order_before(*stream_);
    auto values = sync_point();
    if (!values.empty()) ++sync_points_;
    if (stream_) StreamPoint(*stream_).order_before_current();
    if (stream_ && !values.empty() && ranks.size() == mesh_->world().size())
      user_p2p_pending = false;
    return values;
  }

  Sequencer::WorkHandle enqueue(const char* label, std::string payload,
                                std::vector<at::Tensor> tensors,
                                std::function<void()> body = nullptr);
  Sequencer::WorkHandle start_read(const AllGatherer::Read& read, at::Tensor into,
                                   RequestKind kind);

  /// Gives no memory and no obstacle unless weights at `location` should exist once on the host.
  SharedMemory::Attempt share_weight_memory(Location location, const std::string& call) const;
  /// Ends connecting. `buffer_bytes` is the size of the transport's send buffer.
  void make_proxy(int64_t buffer_bytes);
  /// Runs `body` on the worker, with the transport that `requests` allow.
  void run_for(std::span<const Request> requests, const std::function<void()>& body);
  void count_buffer(int64_t bytes) {
    entries_.push_back(store_.ledger()->record(Kind::kBuffers, bytes));
  }
  void serve_reads(std::span<const Request> requests, const at::Tensor& into);

  std::shared_ptr<Mesh> mesh_;
  Communicator communicator_;
  std::vector<LocalShard> local_shards_;
  ShardStore store_;
  Reducer reducer_{store_};
  TransportSizes sizes_;
  std::unique_ptr<Transport> transport_;
  /// What has gone through host memory in its place; see [Note: launch order].
  TrafficMeter through_host_;
  std::optional<ProxyBuffers> proxy_;
  std::optional<AllGatherer> gatherer_;
  std::optional<ReduceScatterer> scatterer_;
  /// The buffers of the mesh, the transport, the proxy, the all-gather and the reduce-scatter.
  int64_t buffer_bytes_ = 0;
  std::function<void()> after_round_;
  /// By unit: its latest `all_gather_weights`.
  std::map<int, Sequencer::WorkHandle> arriving_;
  std::mutex arriving_mutex_;
  int64_t version_ = 0;
  int64_t sync_points_ = 0;
  bool shared_memory_ = false;
  bool has_intra_host_transport_ = false;
  std::vector<Ledger::Entry> entries_;
  /// The worker's stream, on an accelerator.
  std::optional<c10::Stream> stream_;
  /// The stream that was current when the model was prepared.
  std::optional<c10::Stream> home_stream_;
  PhaseTimes times_;
};

}  // namespace aliquot
