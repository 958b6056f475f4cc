#include "shard/shards.h"

#include <ATen/ops/empty.h>

#include "comm/outboxes.h"
#include "internals/streams.h"

namespace aliquot {
namespace {

constexpr const char* kReduce = "reduce";
constexpr const char* kRead = "read";
constexpr const char* kTogether = "exchange";

using Read = AllGatherer::Read;

void end_job(const Communicator& communicator, const std::string& cause) {
  communicator.sequencer().abandon(concat("rank ", communicator.job_rank(), " failed: ", cause));
}

}  // namespace

Shards::Shards(std::shared_ptr<Mesh> mesh, Dims dims, std::vector<LocalShard> local_shards,
               Layout layout, Policy policy, at::Device device,
               const std::optional<std::filesystem::path>& folder)
    : mesh_(std::move(mesh)),
      communicator_((*mesh_)[dims]),
      local_shards_(std::move(local_shards)),
      store_(std::move(layout), policy, communicator_.rank(), device, folder,
             std::bind_front(end_job, communicator_)),
      sizes_(transport_sizes(store_.layout(), communicator_.hosts(), policy, !device.is_cpu())) {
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
  const int64_t outboxes = Outboxes::bytes_needed(size, sizes_.capacity);
  const SharedMemory::Attempt attempt = communicator_.share_memory(outboxes, call);
  if (!attempt.memory) return attempt.obstacle;
  const auto weights = share_weight_memory(store_.policy().locations.weights, call);
  if (!weights.obstacle.empty()) return weights.obstacle;
  if (weights.memory) store_.share_weights(weights.memory);
  shared_memory_ = true;
  transport_ = make_shared_memory_transport(attempt.memory, communicator_.rank(), size,
                                            sizes_.capacity, communicator_.sequencer().alarm());
  count_buffer(outboxes / size);
  make_proxy(sizes_.capacity);
  return std::nullopt;
}

void Shards::use_c10d(const Job& job) {
  Buffer both = store_.new_buffer(sizes_.send + sizes_.receive);
  int64_t shared_bytes = 0;
  transport_ = mesh_->connect(
      job, communicator_,
      {store_.device(), std::max(sizes_.send, sizes_.capacity),
       both.tensor.narrow(0, 0, sizes_.send), both.tensor.narrow(0, sizes_.send, sizes_.receive)},
      shared_bytes);
  entries_.push_back(std::move(both.entry));
  has_intra_host_transport_ = shared_bytes > 0;
  count_buffer(shared_bytes);
  make_proxy(sizes_.send);
}

void Shards::make_proxy(int64_t buffer_bytes) {
  const Hosts& hosts = communicator_.hosts();
  const Policy& policy = store_.policy();
  const bool compressing = policy.compress_weights || policy.compress_gradients;
  const auto scratch = [&](bool needed) {
    return store_.new_buffer(needed && hosts.count() > 1 ? buffer_bytes : 0);
  };
  proxy_.emplace(ProxyBuffers{
      store_, hosts, transport_.get(), sizes_.capacity,
      scratch(compressing || hosts.local_ranks(communicator_.rank()).size() > 1),
      scratch(compressing), scratch(policy.compress_gradients), store_.new_buffer(sizes_.bucket)});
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

Sequencer::WorkHandle Shards::submit(Request request, bool unordered, std::any attachment) {
  Sequencer& sequencer = communicator_.sequencer();
  if (stream_ && communicator_.size() > 1) {
    return communicator_.group->root().launch_order().enqueue(
        sequencer, communicator_.timeout, std::move(request), unordered, std::move(attachment));
  }
  return unordered ? sequencer.enqueue_unordered(std::move(request), std::move(attachment))
                   : sequencer.enqueue(std::move(request), std::move(attachment));
}

Sequencer::WorkHandle Shards::enqueue(const char* label, std::string payload,
                                      std::vector<at::Tensor> tensors, std::function<void()> body) {
  return submit(
      {RequestKind::kWork, communicator_.model, label, std::move(payload)}, false,
      Attachment{point_past_user_p2p(store_.device()), std::move(tensors), std::move(body)});
}

Sequencer::WorkHandle Shards::start_read(const Read& read, at::Tensor into, RequestKind kind) {
  return submit({kind, communicator_.model, kRead, encode(read)}, true,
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
  if (!contribution.spans.empty())
    return enqueue(kReduce, encode(contribution), std::move(gradients));
  // It launches nothing, so this rank's next launch need not wait for it.
  Request request{RequestKind::kWork, communicator_.model, kReduce, encode(contribution)};
  if (stream_) request.position = communicator_.group->root().launch_order().no_position();
  return communicator_.sequencer().enqueue(std::move(request),
                                           Attachment{point_past_user_p2p(store_.device()), {}});
}

Sequencer::WorkHandle Shards::start_fetch(int unit, at::Tensor into) {
  const Policy& policy = store_.policy();
  // A server's ranks are at different steps. Its updates invalidate the host copy themselves, and
  // any other change comes before a sync point.
  const int64_t version = policy.served ? sync_points_ : version_;
  // A prefetched unit may never be waited for.
  if (stream_) record_stream(*stream_, into.storage());
  return start_read({.unit = unit, .end = layout().units()[unit].size, .version = version},
                    std::move(into), policy.served ? RequestKind::kWork : RequestKind::kCoalesced);
}

at::Tensor Shards::read(StateKind state_kind, int unit, Range range) {
  // A gradient buffer that aliases the local one is whole, but has the sum only in this shard.
  const bool here = state_kind == StateKind::kGradients ? communicator_.size() == 1
                                                        : store_.is_whole(state_kind, unit);
  if (state_kind == StateKind::kWeights) await_weights(unit);
  if (here) return store_.read(state_kind, unit, range);
  if (state_kind == StateKind::kWeights && layout().units()[unit].of_experts) {
    if (const std::optional<Range> own = store_.find_weights(unit, range))
      return store_.read(state_kind, unit, *own);
  }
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

Sequencer::WorkHandle Shards::all_gather(StateKind from, StateKind to, int unit) {
  store_.ensure(to, unit);
  return enqueue(kRead, encode(Read{from, unit, 0, layout().units()[unit].size, true, to}), {});
}

void Shards::all_gather_weights(int unit) {
  Sequencer::WorkHandle handle = all_gather(StateKind::kWeights, StateKind::kWeights, unit);
  if (!store_.policy().overlap_param_gather) return;
  const std::lock_guard lock(arriving_mutex_);
  arriving_[unit] = std::move(handle);
}

void Shards::await_weights(int unit) {
  if (!store_.policy().overlap_param_gather) return;
  std::unique_lock lock(arriving_mutex_);
  const Sequencer::WorkHandle handle = arriving_[unit];
  lock.unlock();
  if (!handle) return;
  if (communicator_.sequencer().done(handle)) return follow(handle);
  const Stopwatch watch(times_.gather);
  wait(handle, "the other ranks' new weights");
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (communicator_.size() == 1 || tensor.numel() == 0) return;
  const at::Tensor bytes = tensor.view({-1}).view(at::kByte);
  run_together(concat("tensors from rank ", communicator_.job_ranks()[root]),
               [=, this] { gatherer_->broadcast(bytes, root); });
}

void Shards::run_together(std::string_view what, std::function<void()> body) {
  const Stopwatch watch(times_.wait);
  wait(enqueue(kTogether, {}, {}, std::move(body)), what);
}

void Shards::run_for(std::span<const Request> requests, const std::function<void()>& body) {
  if (communicator_.size() == 1 || keeps_launch_order(requests, communicator_.size())) {
    proxy_->transport = transport_.get();
    return run_on_worker(store_.device(), stream_, body);
  }
  Group& root = communicator_.group->root();
  const auto wait = [&](const Sequencer::WorkHandle& handle) {
    root.sequencer().wait(handle, communicator_.timeout, "the other ranks' shards");
  };
  const auto staged = make_mailbox_transport(
      root.mailbox(), wait, concat("shards of ", communicator_.model, " from "),
      communicator_.rank(), communicator_.job_ranks(), {store_.device(), sizes_.capacity});
  if (communicator_.hosts().count() > 1) staged->set_hosts(communicator_.hosts(), nullptr);
  proxy_->transport = staged.get();
  run_on_worker(store_.device(), stream_, body);
  through_host_.add(staged->traffic());
}

void Shards::work(std::span<const Request> requests, const StreamPoint* ready,
                  const std::function<void()>& body) {
  run_for(requests, [&] {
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
                    label == kReduce ? "sum" : (label == kRead ? "gather" : kTogether));
  run_for(requests, [&] {
    if (own != nullptr) own->ready.order_before_current();
    if (label == kReduce) {
      reducer_.reduce(requests, tensors, *scatterer_);
      if (after_round_) after_round_();
    } else if (label == kRead) {
      serve_reads(requests, tensors.empty() ? at::Tensor() : tensors.front());
    } else if (own != nullptr) {
      own->body();
    }
    if (own != nullptr) *own->done = StreamPoint(store_.device());
  });
}

void Shards::serve_reads(std::span<const Request> requests, const at::Tensor& into) {
  std::map<std::string, RankSet> readers;
  for (const Request& request : requests) readers[request.payload] |= request.ranks;
  for (const auto& [payload, ranks] : readers) {
    gatherer_->read(decode<Read>(payload), ranks,
                    ranks.contains(communicator_.rank()) ? into : at::Tensor());
  }
}

}  // namespace aliquot
