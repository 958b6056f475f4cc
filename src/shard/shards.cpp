#include "shard/shards.h"

#include <ATen/ops/empty.h>

#include "comm/carrier.h"
#include "comm/outboxes.h"
#include "internals/streams.h"

namespace aliquot {
namespace {

constexpr const char* kReduce = "reduce";
constexpr const char* kRead = "read";
constexpr const char* kBroadcast = "broadcast";
constexpr const char* kStack = "stack";

using Read = AllGatherer::Read;

void end_job(const Channel& channel, const std::string& cause) {
  channel.sequencer().abandon(concat("rank ", channel.job_rank(), " failed: ", cause));
}

}  // namespace

Shards::Shards(std::shared_ptr<Mesh> mesh, std::vector<Portion> local_shards, Layout layout,
               Policy policy, at::Device device, const std::optional<std::filesystem::path>& folder)
    : mesh_(std::move(mesh)),
      channel_(mesh_->data()),
      local_shards_(std::move(local_shards)),
      store_(std::move(layout), policy, channel_.rank(), device, folder,
             [channel = channel_](const std::string& cause) { end_job(channel, cause); }),
      capacity_(wire_sizes(store_.layout(), channel_.hosts()).capacity),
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

Segment::Attempt Shards::share_weight_memory(Location location, const std::string& call) const {
  const int64_t bytes = Store::shared_weight_bytes(layout());
  const bool wanted = store_.policy().weights == Placement::kSharded && !store_.policy().served &&
                      location == Location::kDevice;
  return wanted && bytes > 0 ? channel_.share_memory(bytes, call) : Segment::Attempt();
}

std::optional<std::string> Shards::use_shared_memory() {
  const std::string call = "prepare()";
  const int size = channel_.size();
  const int64_t outboxes = Outboxes::bytes_needed(size, capacity_);
  const Segment::Attempt attempt = channel_.share_memory(outboxes, call);
  if (!attempt.segment) return attempt.obstacle;
  const Segment::Attempt weights = share_weight_memory(store_.policy().locations.weights, call);
  if (!weights.obstacle.empty()) return weights.obstacle;
  if (weights.segment) store_.share_weights(weights.segment);
  shared_memory_ = true;
  transport_ = make_shared_memory_transport(attempt.segment, channel_.rank(), size, capacity_,
                                            channel_.sequencer().alarm());
  transport_bytes_ = outboxes / size;
  transport_entry_ = store_.ledger()->record(Kind::kBuffers, transport_bytes_);
  make_proxy(capacity_);
  return std::nullopt;
}

void Shards::use_c10d(BackendPtr backend) {
  const auto [capacity, send, receive] = wire_sizes(layout(), channel_.hosts());
  transport_bytes_ = send + receive;
  Buffer both =
      allocate(*store_.ledger(), Kind::kBuffers, transport_bytes_, at::kByte, store_.device());
  transport_ = make_c10d_transport(std::move(backend), both.tensor.narrow(0, 0, send),
                                   both.tensor.narrow(0, send, receive),
                                   channel_.sequencer().alarm(), channel_.job_ranks());
  transport_entry_ = std::move(both.entry);
  const int64_t shared_bytes = mesh_->set_hosts(channel_, *transport_, send);
  has_intra_host_transport_ = shared_bytes > 0;
  intra_host_entry_ = store_.ledger()->record(Kind::kBuffers, shared_bytes);
  transport_bytes_ += shared_bytes;
  make_proxy(send);
}

void Shards::make_proxy(int64_t buffer_bytes) {
  const Hosts& hosts = channel_.hosts();
  const Policy& policy = store_.policy();
  const bool compressing = policy.compress_weights || policy.compress_gradients;
  const auto scratch = [&](bool needed) {
    const int64_t bytes = needed && hosts.count() > 1 ? buffer_bytes : 0;
    transport_bytes_ += bytes;
    return allocate(*store_.ledger(), Kind::kBuffers, bytes, at::kByte, store_.device());
  };
  proxy_.emplace(ProxyBuffers{store_, hosts, *transport_, capacity_,
                              scratch(compressing || hosts.mates(channel_.rank()).size() > 1),
                              scratch(compressing), scratch(policy.compress_gradients)});
  gatherer_ = std::make_unique<AllGatherer>(*proxy_);
  scatterer_ = std::make_unique<ReduceScatterer>(*proxy_);
  transport_bytes_ += gatherer_->bytes() + scatterer_->bytes();
}

void Shards::relocate(Locations locations, const std::string& call) {
  barrier(call);
  // Only now is every round over.
  for (const bool alone : meet(call, store_.has_weights_alone())) {
    if (!alone) fail("model state cannot change its tier once there are gradients or moments");
  }
  Segment::Attempt weights;
  if (shared_memory_ && locations.weights != store_.policy().locations.weights) {
    weights = share_weight_memory(locations.weights, call);
  }
  if (!weights.obstacle.empty()) {
    shared_memory_ = false;
    if (channel_.rank() == 0) {
      notice(concat("too little shared memory (", weights.obstacle, "); weights will be fetched"));
    }
  }
  try {
    store_.relocate(locations, weights.segment);
  } catch (const std::exception& error) {
    end_job(channel_, error.what());
    throw;
  }
  barrier(call);
}

Note Shards::make_request(const char* label, std::string payload) const {
  return {NoteKind::kWork, channel_.model, label, std::move(payload)};
}

std::any Shards::attach(std::vector<at::Tensor> tensors) const {
  return Attachment{point_past_foreign_work(store_.device()), std::move(tensors)};
}

void Shards::wait(const Sequencer::Ticket& handle, std::string_view what) const {
  channel_.wait(handle, what);
  follow(handle);
}

void Shards::follow(const Sequencer::Ticket& handle) {
  std::any_cast<const Attachment&>(handle->attachment).done->order_before_current();
}

Sequencer::Ticket Shards::contribute(const Contribution& contribution,
                                     std::vector<at::Tensor> gradients) {
  return channel_.sequencer().post(make_request(kReduce, encode(contribution)),
                                   attach(std::move(gradients)));
}

Sequencer::Ticket Shards::start_fetch(int unit, at::Tensor into) {
  Note request = make_request(
      kRead, encode(Read{.unit = unit, .end = layout().units()[unit].size, .version = version_}));
  // Served together, a host's ranks share the bytes that cross, both ways of a link are busy, and a
  // disk is read once. Accelerators have links even on one host.
  const Policy& policy = store_.policy();
  const bool crosses =
      channel_.hosts().count() > 1 ? !policy.host_copy : stream_ && channel_.size() > 1;
  const bool from_disk = channel_.size() > 1 && policy.locations.weights == Location::kDisk;
  if ((crosses || from_disk) && !policy.served) request.kind = NoteKind::kCommon;
  // A prefetched unit may never be waited for.
  if (stream_) lend_to(*stream_, into.storage());
  return channel_.sequencer().request(std::move(request), attach({std::move(into)}));
}

at::Tensor Shards::read(Plane plane, int unit, Range range) {
  // A gradient buffer that aliases the local one is whole, but only this rank's slices hold the
  // sum.
  const bool here =
      plane == Plane::kGradients ? channel_.size() == 1 : store_.is_whole(plane, unit);
  if (here) return store_.read(plane, unit, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into = at::empty({range.size()},
                              at::TensorOptions(store_.type(plane, unit)).device(store_.device()));
  const Stopwatch watch(times_.gather);
  const Note request = make_request(kRead, encode(Read{plane, unit, range.begin, range.end}));
  wait(channel_.sequencer().request(request, attach({into})), "the other ranks' shards");
  return into;
}

Values Shards::read_weights(int parameter) {
  const Layout::Parameter& entry = layout().parameters()[parameter];
  Values values{read(Plane::kWeights, entry.unit, entry.range)};
  if (store_.has(Plane::kWeightsRest, entry.unit)) {
    values.rest = read(Plane::kWeightsRest, entry.unit, entry.range);
  }
  return values;
}

void Shards::all_gather(Plane from, Plane to, int unit) {
  const Read read{from, unit, 0, layout().units()[unit].size, true, to};
  channel_.sequencer().post(make_request(kRead, encode(read)), attach({}));
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (channel_.size() == 1 || tensor.numel() == 0) return;
  const Stopwatch watch(times_.wait);
  wait(channel_.sequencer().post(make_request(kBroadcast, encode(root)),
                                 attach({tensor.view({-1}).view(at::kByte)})),
       concat("tensors from rank ", channel_.job_ranks()[root]));
}

at::Tensor Shards::stack_rows(const at::Tensor& row) {
  if (channel_.size() == 1) return row.unsqueeze(0);
  at::Tensor rows = row.repeat({channel_.size(), 1});
  const Stopwatch watch(times_.wait);
  wait(channel_.sequencer().post(make_request(kStack, {}), attach({rows})),
       "the other ranks' norms");
  return rows;
}

void Shards::work(const StreamPoint* ready, const std::function<void()>& body) {
  run_on_worker(store_.device(), stream_, [&] {
    if (ready != nullptr) ready->order_before_current();
    body();
    await(StreamPoint(store_.device()), channel_.sequencer().alarm());
  });
}

void Shards::serve(std::span<const Note> notes, const std::any& attachment) {
  const auto* own = std::any_cast<Attachment>(&attachment);
  const std::vector<at::Tensor> none;
  const std::vector<at::Tensor>& tensors = own != nullptr ? own->tensors : none;
  const std::string& label = notes.front().label;
  const Phase phase(Lane::kTransfers, Activity::kTransfer,
                    label == kReduce ? "sum" : (label == kRead ? "gather" : kBroadcast));
  run_on_worker(store_.device(), stream_, [&] {
    if (own != nullptr) own->ready.order_before_current();
    if (label == kReduce) {
      reducer_.reduce(notes, tensors, *scatterer_);
    } else if (label == kBroadcast) {
      gatherer_->broadcast(decode<int>(notes.front().payload), tensors.at(0));
    } else if (label == kStack) {
      gatherer_->fill_rows(tensors.at(0));
    } else {
      serve_reads(notes, tensors);
    }
    if (own != nullptr) *own->done = StreamPoint(store_.device());
  });
}

void Shards::serve_reads(std::span<const Note> notes, const std::vector<at::Tensor>& tensors) {
  std::map<std::string, std::vector<int>> readers;
  for (const Note& request : notes) readers[request.payload].push_back(request.rank);
  for (auto& [payload, ranks] : readers) {
    std::ranges::sort(ranks);
    const bool mine = std::ranges::binary_search(ranks, channel_.rank());
    gatherer_->read(decode<Read>(payload), ranks,
                    mine && !tensors.empty() ? tensors.front() : at::Tensor());
  }
}

}  // namespace aliquot
