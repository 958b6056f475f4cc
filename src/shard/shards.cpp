#include "shard/shards.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include "comm/carrier.h"
#include "comm/outboxes.h"

namespace aliquot {
namespace {

constexpr const char* kReduce = "reduce";
constexpr const char* kRead = "read";
constexpr const char* kBroadcast = "broadcast";
constexpr int64_t kSmallestWire = 64 * kKiB;

struct Read {
  Plane plane = Plane::kWeights;
  int unit = 0;
  int64_t begin = 0;
  int64_t end = 0;
  /// Whether every rank puts it in its whole plane `to`, and not in a tensor.
  bool to_plane = false;
  Plane to = Plane::kWeights;

  auto fields() { return std::tie(plane, unit, begin, end, to_plane, to); }
};

void end_job(const Channel& channel, const std::string& cause) {
  channel.sequencer().abandon(concat("rank ", channel.job_rank(), " failed: ", cause));
}

}  // namespace

Shards::Shards(std::shared_ptr<Mesh> mesh, std::vector<Portion> portions, Layout layout,
               Policy policy, at::Device device, const std::optional<std::filesystem::path>& folder)
    : mesh_(std::move(mesh)),
      channel_(mesh_->data()),
      portions_(std::move(portions)),
      store_(std::move(layout), policy, channel_.rank(), device, folder,
             [channel = channel_](const std::string& cause) { end_job(channel, cause); }),
      capacity_(std::max(store_.layout().send_bytes(), kSmallestWire)),
      mesh_entry_(store_.ledger()->record(Kind::kBuffers, mesh_->usage().buffer_bytes)) {
  if (!device.is_cpu()) {
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
  }
}

RankSetting Shards::setting() const {
  return {!store_.device().is_cpu(), shared_memory_, wire_bytes_ + mesh_->usage().buffer_bytes};
}

Segment::Attempt Shards::make_weight_segment(Location location, const std::string& call) const {
  const int64_t bytes = Store::shared_weight_bytes(layout());
  const bool wanted =
      store_.policy().weights == Placement::kSharded && location == Location::kDevice;
  return wanted && bytes > 0 ? channel_.share_memory(bytes, call) : Segment::Attempt();
}

std::optional<std::string> Shards::use_shared_memory() {
  const std::string call = "prepare()";
  const int size = channel_.size();
  const int64_t outboxes = Outboxes::bytes_needed(size, capacity_);
  const Segment::Attempt attempt = channel_.share_memory(outboxes, call);
  if (!attempt.segment) return attempt.obstacle;
  const Segment::Attempt weights = make_weight_segment(store_.policy().locations.weights, call);
  if (!weights.obstacle.empty()) return weights.obstacle;
  if (weights.segment) store_.share_weights(weights.segment);
  shared_memory_ = true;
  wire_ = make_shared_wire(attempt.segment, channel_.rank(), size, capacity_,
                           channel_.sequencer().alarm());
  wire_bytes_ = outboxes / size;
  wire_entry_ = store_.ledger()->record(Kind::kBuffers, wire_bytes_);
  return std::nullopt;
}

void Shards::use_c10d(BackendPtr backend) {
  const int64_t send = channel_.size() > 1 ? capacity_ : 0;
  const int64_t receive = layout().receive_bytes();
  wire_bytes_ = send + receive;
  Buffer both = allocate(*store_.ledger(), Kind::kBuffers, wire_bytes_, at::kByte, store_.device());
  wire_ = make_c10d_wire(std::move(backend), both.tensor.narrow(0, 0, send),
                         both.tensor.narrow(0, send, receive), channel_.sequencer().alarm(),
                         channel_.job_ranks());
  wire_entry_ = std::move(both.entry);
}

void Shards::relocate(Locations locations, const std::string& call) {
  meet(call);
  // Only now is every round over.
  for (const bool alone : meet(call, store_.has_weights_alone())) {
    if (!alone) fail("model state cannot change its tier once there are gradients or moments");
  }
  Segment::Attempt weights;
  if (shared_memory_ && locations.weights != store_.policy().locations.weights) {
    weights = make_weight_segment(locations.weights, call);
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
  meet(call);
}

Note Shards::note(const char* label, std::string payload) const {
  return {NoteKind::kWork, channel_.model, label, std::move(payload)};
}

std::any Shards::attach(std::vector<at::Tensor> tensors) const {
  return Attachment{StreamPoint(store_.device()), std::move(tensors)};
}

Sequencer::Ticket Shards::contribute(const Contribution& contribution,
                                     std::vector<at::Tensor> gradients) {
  return channel_.sequencer().post(note(kReduce, encode(contribution)),
                                   attach(std::move(gradients)));
}

Sequencer::Ticket Shards::start_read(Plane plane, int unit, Range range, at::Tensor into) {
  return channel_.sequencer().request(
      note(kRead, encode(Read{plane, unit, range.begin, range.end})), attach({std::move(into)}));
}

at::Tensor Shards::read(Plane plane, int unit, Range range) {
  // An overlaid gradient plane is whole, but only this rank's slices of it hold the sum.
  const bool here =
      plane == Plane::kGradients ? channel_.size() == 1 : store_.is_whole(plane, unit);
  if (here) return store_.read(plane, unit, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into = at::empty({range.size()},
                              at::TensorOptions(store_.type(plane, unit)).device(store_.device()));
  const Stopwatch watch(times_.gather);
  channel_.wait(start_read(plane, unit, range, into), "the other ranks' shards");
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
  channel_.sequencer().post(note(kRead, encode(read)), attach({}));
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (channel_.size() == 1 || tensor.numel() == 0) return;
  const Stopwatch watch(times_.wait);
  channel_.wait(channel_.sequencer().post(note(kBroadcast, encode(root)),
                                          attach({tensor.view({-1}).view(at::kByte)})),
                concat("tensors from rank ", channel_.job_ranks()[root]));
}

void Shards::serve(std::span<const Note> notes, const std::any& attachment) try {
  keep_to_this_thread();
  const c10::OptionalStreamGuard stream(stream_);
  const auto* own = std::any_cast<Attachment>(&attachment);
  if (own != nullptr) own->ready.order_before_current();
  const std::vector<at::Tensor> none;
  const std::vector<at::Tensor>& tensors = own != nullptr ? own->tensors : none;

  if (notes.front().label == kReduce) {
    reducer_.reduce(notes, tensors, *wire_);
  } else if (notes.front().label == kBroadcast) {
    serve_broadcast(decode<int>(notes.front().payload), tensors.at(0));
  } else {
    std::map<std::string, std::vector<int>> readers;
    for (const Note& note : notes) readers[note.payload].push_back(note.rank);
    for (const auto& [payload, ranks] : readers) {
      const bool mine = std::find(ranks.begin(), ranks.end(), channel_.rank()) != ranks.end();
      serve_read(payload, ranks, mine && !tensors.empty() ? tensors.front() : at::Tensor());
    }
  }

  // A ticket that is done means that the device is done, too.
  for (const StreamPoint end(store_.device()); !end.reached(); std::this_thread::yield()) {
    channel_.sequencer().alarm().check();
  }
} catch (const c10::Error& error) {
  fail(error.what_without_backtrace());
}

void Shards::serve_read(const std::string& payload, const std::vector<int>& readers,
                        const at::Tensor& into) {
  const auto read = decode<Read>(payload);
  const int me = channel_.rank();
  const bool in_place = read.to_plane && store_.coincide(read.plane, read.to, read.unit);
  if (in_place && channel_.size() == 1) return;
  const at::ScalarType type = store_.type(read.plane, read.unit);
  const int64_t most = capacity_ / static_cast<int64_t>(c10::elementSize(type));
  for (const int bucket : layout().units()[read.unit].buckets) {
    const Range wanted = intersect(layout().buckets()[bucket].range, {read.begin, read.end});
    for (const Range pass : split(wanted, most)) {
      Transfer transfer(channel_.size(), type);
      Leases leases;
      const auto lease = [&](Plane plane, Range piece, Access access) {
        return leases.emplace_back(store_.lease(plane, false, bucket, piece, access)).tensor();
      };
      for (int owner = 0; owner < channel_.size(); ++owner) {
        const Range piece = intersect(pass, layout().slice(bucket, owner));
        if (piece.empty()) continue;
        at::Tensor target = into.defined() ? part(into, piece.shifted(-read.begin)) : into;
        if (read.to_plane && !(owner == me && in_place)) {
          target = lease(read.to, piece, Access::kWrite);
        }
        if (owner != me) {
          transfer.into[owner] = target;
          transfer.counts[owner] = target.defined() ? piece.size() : 0;
          continue;
        }
        const at::Tensor source = lease(read.plane, piece, Access::kRead);
        if (target.defined()) target.copy_(source);
        for (const int reader : readers) {
          if (reader != me) transfer.send[reader] = {source};
        }
      }
      wire_->exchange(transfer);
    }
  }
}

void Shards::serve_broadcast(int root, const at::Tensor& bytes) {
  for (const Range range : split({0, bytes.numel()}, capacity_)) {
    const at::Tensor piece = part(bytes, range);
    Transfer transfer(channel_.size(), at::kByte);
    if (channel_.rank() == root) {
      transfer.send.assign(channel_.size(), {piece});
      transfer.send[root].clear();
    } else {
      transfer.counts[root] = piece.numel();
      transfer.into[root] = piece;
    }
    wire_->exchange(transfer);
  }
}

}  // namespace aliquot
