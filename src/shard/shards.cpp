#include "shard/shards.h"

#include <ATen/ops/empty.h>

#include "comm/chunked_transport.h"
#include "comm/outboxes.h"
#include "internals/streams.h"

namespace aliquot {
namespace {

constexpr const char* kReduce = "reduce";
constexpr const char* kRead = "read";
constexpr const char* kBroadcast = "broadcast";
constexpr const char* kStack = "stack";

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
             [communicator = communicator_](const std::string& cause) {
               end_job(communicator, cause);
             }),
      capacity_(transport_sizes(store_.layout(), communicator_.hosts()).capacity),
      mesh_entry_(store_.ledger()->record(Kind::kBuffers, mesh_->usage().buffer_bytes)) {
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

RankSetting Shards::setting() const {
  return {!store_.device().is_cpu(), shared_memory_,
          transport_bytes_ + mesh_->usage().buffer_bytes};
}

SharedMemory::Attempt Shards::share_weight_memory(Location location,
                                                  const std::string& call) const {
  const int64_t bytes = ShardStore::shared_weight_bytes(layout());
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
  const SharedMemory::Attempt weights =
      share_weight_memory(store_.policy().locations.weights, call);
  if (!weights.obstacle.empty()) return weights.obstacle;
  if (weights.memory) store_.share_weights(weights.memory);
  shared_memory_ = true;
  transport_ = make_shared_memory_transport(attempt.memory, communicator_.rank(), size, capacity_,
                                            communicator_.sequencer().alarm());
  transport_bytes_ = outboxes / size;
  transport_entry_ = store_.ledger()->record(Kind::kBuffers, transport_bytes_);
  make_proxy(capacity_);
  return std::nullopt;
}

void Shards::use_c10d(BackendPtr backend) {
  const auto [capacity, send, receive] = transport_sizes(layout(), communicator_.hosts());
  transport_bytes_ = send + receive;
  Buffer both =
      allocate(*store_.ledger(), Kind::kBuffers, transport_bytes_, at::kByte, store_.device());
  transport_ = make_c10d_transport(std::move(backend), both.tensor.narrow(0, 0, send),
                                   both.tensor.narrow(0, send, receive),
                                   communicator_.sequencer().alarm(), communicator_.job_ranks());
  transport_entry_ = std::move(both.entry);
  const int64_t shared_bytes = mesh_->set_hosts(communicator_, *transport_, send);
  has_intra_host_transport_ = shared_bytes > 0;
  intra_host_entry_ = store_.ledger()->record(Kind::kBuffers, shared_bytes);
  transport_bytes_ += shared_bytes;
  make_proxy(send);
}

void Shards::make_proxy(int64_t buffer_bytes) {
  const Hosts& hosts = communicator_.hosts();
  const Policy& policy = store_.policy();
  const bool compressing = policy.compress_weights || policy.compress_gradients;
  const auto scratch = [&](bool needed) {
    const int64_t bytes = needed && hosts.count() > 1 ? buffer_bytes : 0;
    transport_bytes_ += bytes;
    return allocate(*store_.ledger(), Kind::kBuffers, bytes, at::kByte, store_.device());
  };
  proxy_.emplace(
      ProxyBuffers{store_, hosts, *transport_, capacity_,
                   scratch(compressing || hosts.local_ranks(communicator_.rank()).size() > 1),
                   scratch(compressing), scratch(policy.compress_gradients)});
  gatherer_ = std::make_unique<AllGatherer>(*proxy_);
  scatterer_ = std::make_unique<ReduceScatterer>(*proxy_);
  transport_bytes_ += gatherer_->bytes() + scatterer_->bytes();
}

void Shards::relocate(Locations locations, const std::string& call) {
  barrier(call);
  // Only now is every round over.
  for (const bool alone : all_gather_object(call, store_.has_weights_alone())) {
    if (!alone) fail("model state cannot change its tier once there are gradients or moments");
  }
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

Request Shards::make_request(const char* label, std::string payload) const {
  return {RequestKind::kWork, communicator_.model, label, std::move(payload)};
}

std::any Shards::attach(std::vector<at::Tensor> tensors) const {
  return Attachment{point_past_user_p2p(store_.device()), std::move(tensors)};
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
  return communicator_.sequencer().enqueue(make_request(kReduce, encode(contribution)),
                                           attach(std::move(gradients)));
}

Sequencer::WorkHandle Shards::start_fetch(int unit, at::Tensor into) {
  Request request = make_request(
      kRead, encode(Read{.unit = unit, .end = layout().units()[unit].size, .version = version_}));
  // Served together, a host's ranks share the bytes that cross, both ways of a link are busy, and a
  // disk is read once. Accelerators have links even on one host.
  const Policy& policy = store_.policy();
  const bool crosses =
      communicator_.hosts().count() > 1 ? !policy.host_copy : stream_ && communicator_.size() > 1;
  const bool from_disk = communicator_.size() > 1 && policy.locations.weights == Location::kDisk;
  if ((crosses || from_disk) && !policy.served) request.kind = RequestKind::kCoalesced;
  // A prefetched unit may never be waited for.
  if (stream_) record_stream(*stream_, into.storage());
  return communicator_.sequencer().enqueue_unordered(std::move(request), attach({std::move(into)}));
}

at::Tensor Shards::read(StateKind state_kind, int unit, Range range) {
  // A gradient buffer that aliases the local one is whole, but only this rank's slices hold the
  // sum.
  const bool here = state_kind == StateKind::kGradients ? communicator_.size() == 1
                                                        : store_.is_whole(state_kind, unit);
  if (here) return store_.read(state_kind, unit, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into = at::empty(
      {range.size()}, at::TensorOptions(store_.type(state_kind, unit)).device(store_.device()));
  const Stopwatch watch(times_.gather);
  const Request request =
      make_request(kRead, encode(Read{state_kind, unit, range.begin, range.end}));
  wait(communicator_.sequencer().enqueue_unordered(request, attach({into})),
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

void Shards::all_gather(StateKind from, StateKind to, int unit) {
  const Read read{from, unit, 0, layout().units()[unit].size, true, to};
  communicator_.sequencer().enqueue(make_request(kRead, encode(read)), attach({}));
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (communicator_.size() == 1 || tensor.numel() == 0) return;
  const Stopwatch watch(times_.wait);
  wait(communicator_.sequencer().enqueue(make_request(kBroadcast, encode(root)),
                                         attach({tensor.view({-1}).view(at::kByte)})),
       concat("tensors from rank ", communicator_.job_ranks()[root]));
}

at::Tensor Shards::stack_rows(const at::Tensor& row) {
  if (communicator_.size() == 1) return row.unsqueeze(0);
  at::Tensor rows = row.repeat({communicator_.size(), 1});
  const Stopwatch watch(times_.wait);
  wait(communicator_.sequencer().enqueue(make_request(kStack, {}), attach({rows})),
       "the other ranks' norms");
  return rows;
}

void Shards::work(const StreamPoint* ready, const std::function<void()>& body) {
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
                    label == kReduce ? "sum" : (label == kRead ? "gather" : kBroadcast));
  run_on_worker(store_.device(), stream_, [&] {
    if (own != nullptr) own->ready.order_before_current();
    if (label == kReduce) {
      reducer_.reduce(requests, tensors, *scatterer_);
    } else if (label == kBroadcast) {
      gatherer_->broadcast(decode<int>(requests.front().payload), tensors.at(0));
    } else if (label == kStack) {
      gatherer_->fill_rows(tensors.at(0));
    } else {
      serve_reads(requests, tensors);
    }
    if (own != nullptr) *own->done = StreamPoint(store_.device());
  });
}

void Shards::serve_reads(std::span<const Request> requests,
                         const std::vector<at::Tensor>& tensors) {
  std::map<std::string, std::vector<int>> readers;
  for (const Request& request : requests) readers[request.payload].push_back(request.rank);
  for (auto& [payload, ranks] : readers) {
    std::ranges::sort(ranks);
    const bool mine = std::ranges::binary_search(ranks, communicator_.rank());
    gatherer_->read(decode<Read>(payload), ranks,
                    mine && !tensors.empty() ? tensors.front() : at::Tensor());
  }
}

}  // namespace aliquot
