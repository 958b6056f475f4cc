#include "shard/shards.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#ifdef _OPENMP
#include <omp.h>
#endif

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

  auto fields() { return std::tie(plane, unit, begin, end); }
};

/// A second team of threads would compete with the one that is running backward.
void keep_to_this_thread() {
#ifdef _OPENMP
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
#endif
}

}  // namespace

Shards::Shards(Channel channel, Layout layout, Policy policy, at::Device device)
    : channel_(channel),
      store_(std::move(layout), policy, channel.rank(), device),
      capacity_(std::max(store_.layout().send_bytes(), kSmallestWire)) {
  if (!device.is_cpu()) {
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
  }
}

std::optional<std::string> Shards::use_shared_memory() {
  const int size = channel_.size();
  const bool with_weights = store_.policy().weights == Placement::kSharded;
  const int64_t outboxes = Outboxes::bytes_needed(size, capacity_);
  const Segment::Attempt attempt = Segment::create(
      channel_.rank(), size, outboxes + (with_weights ? Store::shared_weight_bytes(layout()) : 0),
      [&](const std::string& text) { return channel_.meet("prepare()", text); }, channel_.timeout);
  if (!attempt.segment) return attempt.obstacle;
  if (with_weights) store_.share_weights(attempt.segment, outboxes);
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
                         both.tensor.narrow(0, send, receive), channel_.sequencer().alarm());
  wire_entry_ = std::move(both.entry);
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
  if (here) return part(store_.whole(plane, unit), range);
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
  channel_.sequencer().post(note(kRead, encode(Read{from, unit, 0, layout().units()[unit].size})),
                            attach({store_.whole(to, unit)}));
}

void Shards::broadcast(const at::Tensor& tensor, int root) {
  if (channel_.size() == 1 || tensor.numel() == 0) return;
  const Stopwatch watch(times_.wait);
  channel_.wait(channel_.sequencer().post(note(kBroadcast, encode(root)),
                                          attach({tensor.view({-1}).view(at::kByte)})),
                concat("tensors from rank ", root));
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
      serve_read(payload, ranks, mine ? tensors.at(0) : at::Tensor());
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
  const at::ScalarType type = store_.type(read.plane, read.unit);
  const int64_t most = capacity_ / static_cast<int64_t>(c10::elementSize(type));
  for (const int bucket : layout().units()[read.unit].buckets) {
    const Range wanted = intersect(layout().buckets()[bucket].range, {read.begin, read.end});
    for (const Range pass : split(wanted, most)) {
      Transfer transfer(channel_.size(), type);
      for (int owner = 0; owner < channel_.size(); ++owner) {
        const Range piece = intersect(pass, layout().slice(bucket, owner));
        if (piece.empty()) continue;
        const at::Tensor target = into.defined() ? part(into, piece.shifted(-read.begin)) : into;
        if (owner != me) {
          transfer.into[owner] = target;
          transfer.counts[owner] = target.defined() ? piece.size() : 0;
          continue;
        }
        const at::Tensor source = store_.view(read.plane, bucket, piece);
        if (target.defined() && target.data_ptr() != source.data_ptr()) target.copy_(source);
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
