#include "shard/shards.h"

#include <ATen/ops/empty.h>

#include "comm/chunked_transport.h"
#include "comm/outboxes.h"
#include "internals/streams.h"

namespace aliquot {
namespace {

constexpr const char* kReduce = "reduce";
constexpr const char* kRead = "read";
constexpr const char* kFill = "broadcast";

using Read = AllGatherer::Read;

void end_job(const Communicator& communicator, const std::string& cause) {
  communicator.sequencer().abandon(concat("rank ", communicator.job_rank(), " failed: ", cause));
}

}  // namespace

Shards::Shards(std::shared_ptr<Mesh> mesh, std::vector<LocalShard> local_shards, Layout layout,
               Policy policy, at::Device device, const std::optional<std::filesystem::path>& folder)
    : mesh_(std::move(mesh)),
      communicator_(mesh_->data()),
      local_shards_(std::move(local_shards)),
      store_(std::move(layout), policy, communicator_.rank(), device, folder,
             std::bind_front(end_job, communicator_)),
      capacity_(transport_sizes(store_.layout(), communicator_.hosts()).capacity) {
  count_buffer(mesh_->usage().buffer_bytes);
  if (!device.is_cpu()) {
    stream_ = new_stream(device, Priority::kHigh);
    home_stream_ = current_stream(device);
  }
}

// Torch hands freed memory out again on the stream that took it, and both have used all of it.
Shards::~Shards() {
  if (!stream_ || !home_stream_) return;
  try {
    StreamPoint(*stream_).order_before(*home_stream_);
    StreamPoint(*home_stream_).order_before(*stream_);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says it
  }
}

SharedMemory::Attempt Shards::share_weight_memory(Location location,
                                                  const std::string& call) const {
  int64_t bytes = 0;
  for (const Layout::Unit& unit : layout().units()) bytes += unit.bytes();
  const bool wanted = store_.policy().weights == Placement::kSharded && !store_.policy().served &&
                      location == Location::kDevice;
  return wanted && bytes > 0 ? communicator_.share_memory(bytes, call) : SharedMemory::Attempt();
}

std::optional<std::string> Shards::use_shared_memory() {
  const std::string call = "prepare()";
  const int size = communicator_.size();
  const int64_t outboxes = Outboxes::bytes_needed(size, capacity_);
  const SharedMemory::Attempt attempt = communicator_.share_memory(outboxes, call);
  if (!attempt.memory) return attempt.obstacle;
  const auto weights = share_weight_memory(store_.policy().locations.weights, call);
  if (!weights.obstacle.empty()) return weights.obstacle;
  if (weights.memory) store_.share_weights(weights.memory);
  shared_memory_ = true;
  transport_ = make_shared_memory_transport(attempt.memory, communicator_.rank(), size, capacity_,
                                            communicator_.sequencer().alarm());
  count_buffer(outboxes / size);
  make_proxy(capacity_);
  return std::nullopt;
}

void Shards::use_c10d(BackendPtr backend) {
  const auto [capacity, send, receive] = transport_sizes(layout(), communicator_.hosts());
  Buffer both = store_.new_buffer(send + receive);
  transport_ = make_c10d_transport(std::move(backend), both.tensor.narrow(0, 0, send),
                                   both.tensor.narrow(0, send, receive),
                                   communicator_.sequencer().alarm(), communicator_.job_ranks());
  entries_.push_back(std::move(both.entry));
  const int64_t shared_bytes = mesh_->set_hosts(communicator_, *transport_, send);
  has_intra_host_transport_ = shared_bytes > 0;
  count_buffer(shared_bytes);
  make_proxy(send);
}

void Shards::make_proxy(int64_t buffer_bytes) {
  const Hosts& hosts = communicator_.hosts();
  const Policy& policy = store_.policy();
  const bool compressing = policy.compress_weights || policy.compress_gradients;
  const auto scratch = [&](bool needed) {
    return store_.new_buffer(needed && hosts.count() > 1 ? buffer_bytes : 0);
  };
  proxy_.emplace(
      ProxyBuffers{store_, hosts, *transport_, capacity_,
                   scratch(compressing || hosts.local_ranks(communicator_.rank()).size() > 1),
                   scratch(compressing), scratch(policy.compress_gradients)});
  gatherer_.emplace(*proxy_);
  scatterer_.emplace(*proxy_);
  buffer_bytes_ = store_.ledger()->held()[Kind::kBuffers];
}

void Shards::relocate(Locations locations, const std::string& call) {
  barrier(call);
  // Only now is every round over.
  if (std::ranges::count(all_gather_object(call, int{store_.has_weights_alone()}), 0) > 0)
    fail("model state cannot change its tier once there are gradients or moments");
  SharedMemory::Attempt weights;
  if (shared_memory_ && locations.weights != store_.policy().locations.weights) {
    weights = share_weight_memory(locations.weights, call);
  }
  if (!weights.obstacle.empty()) {
    shared_memory_ = false;
    if (communicator_.rank() == 0) {
      notice(concat("too little shared memory (", weights.obstacle, "); weights will be fetched"));
    }
  }
  try {
    store_.relocate(locations, weights.memory);
  } catch (const std::exception& error) {
    end_job(communicator_, error.what());
    throw;
  }
  barrier(call);
}

Sequencer::WorkHandle Shards::enqueue(const char* label, std::string payload,
                                      std::vector<at::Tensor> tensors) {
  return communicator_.sequencer().enqueue(
      {RequestKind::kWork, communicator_.model, label, std::move(payload)},
      Attachment{point_past_user_p2p(store_.device()), std::move(tensors)});
}

Sequencer::WorkHandle Shards::start_read(const Read& read, at::Tensor into, RequestKind kind) {
  return communicator_.sequencer().enqueue_unordered(
      {kind, communicator_.model, kRead, encode(read)},
      Attachment{point_past_user_p2p(store_.device()), {std::move(into)}});
}

void Shards::wait(const Sequencer::WorkHandle& handle, std::string_view what) const {
  communicator_.wait(handle, what);
  follow(handle);
}

void Shards::follow(const Sequencer::WorkHandle& handle) {
  std::any_cast<const Attachment&>(handle->attachment).done->order_before_current();
}

Sequencer::WorkHandle Shards::contribute(const Contribution& contribution,
                                         std::vector<at::Tensor> gradients) {
  return enqueue(kReduce, encode(contribution), std::move(gradients));
}

Sequencer::WorkHandle Shards::start_fetch(int unit, at::Tensor into) {
  // Served together, a host's ranks share the bytes that cross, both ways of a link are busy, and a
  // disk is read once. Accelerators have links even on one host.
  const Policy& policy = store_.policy();
  const bool crosses =
      communicator_.hosts().count() > 1 ? !policy.host_copy : stream_ && communicator_.size() > 1;
  const bool from_disk = communicator_.size() > 1 && policy.locations.weights == Location::kDisk;
  const bool together = (crosses || from_disk) && !policy.served;
  // A server's ranks are at different steps. Its updates invalidate the host copy themselves, and
  // any other change comes before a sync point.
  const int64_t version = policy.served ? sync_points_ : version_;
  // A prefetched unit may never be waited for.
  if (stream_) record_stream(*stream_, into.storage());
  return start_read({.unit = unit, .end = layout().units()[unit].size, .version = version},
                    std::move(into), together ? RequestKind::kCoalesced : RequestKind::kWork);
}

at::Tensor Shards::read(StateKind state_kind, int unit, Range range) {
  // A gradient buffer that aliases the local one is whole, but has the sum only in this shard.
  const bool here = state_kind == StateKind::kGradients ? communicator_.size() == 1
                                                        : store_.is_whole(state_kind, unit);
  if (here) return store_.read(state_kind, unit, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into = at::empty(
      {range.size()}, at::TensorOptions(store_.type(state_kind, unit)).device(store_.device()));
  const Stopwatch watch(times_.gather);
  wait(start_read({state_kind, unit, range.begin, range.end}, into, RequestKind::kWork),
       "the other ranks' shards");
  return into;
}

Values Shards::read_weights(int parameter) {
  const Layout::Parameter& entry = layout().parameters()[parameter];
  Values values{read(StateKind::kWeights, entry.unit, entry.range)};
  if (store_.has(StateKind::kWeightsLowBits, entry.unit)) {
    values.low_bits = read(StateKind::kWeightsLowBits, entry.unit, entry.range);
  }
  return values;
}

Lease Shards::lease_gradients(const ShardStore::Piece& piece, at::Device where) const {
  if (store_.policy().optimizer == Placement::kWhole)
    return store_.lease(StateKind::kLocal, false, piece, Access::kRead, where);
  const bool wide = reducer_.sum_of(piece.span).state == Reducer::State::kWidened;
  return store_.lease(StateKind::kGradients, wide, piece, Access::kRead, where);
}

void Shards::all_gather(StateKind from, StateKind to, int unit) {
  store_.ensure(to, unit);
  enqueue(kRead, encode(Read{from, unit, 0, layout().units()[unit].size, true, to}), {});
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (communicator_.size() == 1 || tensor.numel() == 0) return;
  const at::Tensor bytes = tensor.view({-1}).view(at::kByte);
  std::vector<at::Tensor> parts(communicator_.size(), bytes.narrow(0, 0, 0));
  parts[root] = bytes;
  fill(std::move(parts), concat("tensors from rank ", communicator_.job_ranks()[root]));
}

void Shards::fill(std::vector<at::Tensor> parts, std::string_view what) {
  if (communicator_.size() == 1) return;
  const Stopwatch watch(times_.wait);
  wait(enqueue(kFill, {}, std::move(parts)), what);
}

void Shards::work(const StreamPoint* ready, const std::function<void()>& body) {
  worker_ = std::this_thread::get_id();
  run_on_worker(store_.device(), stream_, [&] {
    if (ready != nullptr) ready->order_before_current();
    body();
    await(StreamPoint(store_.device()), communicator_.sequencer().alarm());
  });
}

void Shards::serve(std::span<const Request> requests, const std::any& attachment) {
  const auto* own = std::any_cast<Attachment>(&attachment);
  const std::vector<at::Tensor> none;
  const std::vector<at::Tensor>& tensors = own != nullptr ? own->tensors : none;
  const std::string& label = requests.front().label;
  const Phase phase(Lane::kTransfers, Activity::kTransfer,
                    label == kReduce ? "sum" : (label == kRead ? "gather" : kFill));
  run_on_worker(store_.device(), stream_, [&] {
    if (own != nullptr) own->ready.order_before_current();
    if (label == kReduce) {
      reducer_.reduce(requests, tensors, *scatterer_);
      if (after_round_) after_round_();
    } else if (label == kFill) {
      gatherer_->fill(tensors);
    } else {
      serve_reads(requests, tensors.empty() ? at::Tensor() : tensors.front());
    }
    if (own != nullptr) *own->done = StreamPoint(store_.device());
  });
}

void Shards::serve_reads(std::span<const Request> requests, const at::Tensor& into) {
  std::map<std::string, std::vector<int>> readers;
  for (const Request& request : requests) readers[request.payload].push_back(request.rank);
  for (auto& [payload, ranks] : readers) {
    std::ranges::sort(ranks);
    const bool mine = std::ranges::binary_search(ranks, communicator_.rank());
    gatherer_->read(decode<Read>(payload), ranks, mine ? into : at::Tensor());
  }
}

}  // namespace aliquot
