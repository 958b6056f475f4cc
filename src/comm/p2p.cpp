#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "base/sizes.h"
#include "comm/services.h"

namespace aliquot {
namespace {

constexpr const char* kSendLabel = "send";
constexpr const char* kGetLabel = "get";
/// A text up to this size goes in the request, which saves an exchange. All ranks see requests.
constexpr int64_t kLargestInlineText = 8 * kKiB;

struct P2PHeader {
  /// The receiver of a message, or the rank that exposes a tensor.
  int peer = 0;
  std::string key;
  /// The size of the text, or of the exposed tensor.
  int64_t bytes = 0;
  std::string text = {};
  std::vector<TensorHeader> tensors = {};

  auto fields() { return std::tie(peer, key, bytes, text, tensors); }
};

enum class Availability : uint8_t { kMissing, kThere, kOtherSize };

struct OwnRequest {
  StreamPoint ready;
  P2PMessage message;
  Availability found = Availability::kMissing;
};

/// A message on its way, as any rank sees it.
struct InFlightMessage {
  int from = 0;
  P2PHeader header;
  /// At the receiver. A long text travels as one more tensor, the last.
  std::vector<at::Tensor> tensors = {};
  /// One for each exchange: the source and the target, each defined at its own end.
  std::deque<std::pair<at::Tensor, at::Tensor>> pieces = {};
};

at::Tensor bytes_over(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

struct Exposures {
  struct Entry {
    StreamPoint ready;
    at::Tensor bytes;
  };

  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Entry>> entries;
};

class SequencedP2P final : public P2P, public Service {
 public:
  SequencedP2P(const Communicator& world, std::shared_ptr<ChunkedTransport> chunked)
      : world_(world), chunked_(std::move(chunked)) {}

  void send(int to, const std::string& key, P2PMessage message) override {
    release_sent();
    P2PHeader header{to, key, std::ssize(message.text)};
    if (header.bytes <= kLargestInlineText) header.text = std::move(message.text);
    header.tensors = transformed(message.tensors, header_of);
    const auto handle = request(kSendLabel, header, std::move(message));
    const std::lock_guard lock(mutex_);
    sent_.push_back(handle);
  }

  P2PMessage receive(const std::string& key, std::string_view what) override {
    while (true) {
      if (std::optional<P2PMessage> message = poll(key)) return std::move(*message);
      const auto handle = std::make_shared<Sequencer::Work>();
      std::unique_lock lock(mutex_);
      if (arrived_.contains(key)) continue;
      awaited_.emplace(key, handle);
      lock.unlock();
      world_.wait(handle, what);
    }
  }

  std::optional<P2PMessage> poll(const std::string& key) override {
    release_sent();
    const std::lock_guard lock(mutex_);
    const auto found = arrived_.lower_bound(key);
    if (found == arrived_.end() || found->first != key) return std::nullopt;
    for (const at::Tensor& tensor : found->second.tensors) chunked_->record_use(tensor);
    return std::move(arrived_.extract(found).mapped());
  }

  void flush(std::string_view what) override {
    std::unique_lock lock(mutex_);
    if (sent_.empty()) return;
    const Sequencer::WorkHandle last = sent_.back();
    lock.unlock();
    world_.wait(last, what);
    release_sent();
  }

  std::shared_ptr<void> expose(const std::string& key, at::Tensor bytes) override {
    const auto withdraw = [exposures = exposures_, key](Exposures::Entry* entry) {
      const std::unique_ptr<Exposures::Entry> freed_last(entry);
      const std::lock_guard lock(exposures->mutex);
      const auto found = exposures->entries.find(key);
      if (found != exposures->entries.end() && found->second.expired())
        exposures->entries.erase(found);
    };
    const std::shared_ptr<Exposures::Entry> entry(
        new Exposures::Entry{StreamPoint(chunked_->device()), std::move(bytes)}, withdraw);
    const std::lock_guard lock(exposures_->mutex);
    exposures_->entries[key] = entry;
    return entry;
  }

  bool get(int from, const std::string& key, const at::Tensor& into,
           std::string_view what) override {
    if (!into.is_contiguous())
      fail("'", key, "' cannot be received into a tensor that is not contiguous");
    const auto handle =
        request(kGetLabel, {from, key, static_cast<int64_t>(into.nbytes())}, {{}, {into}});
    world_.wait(handle, what);
    const Availability found = own_request_of(handle->attachment)->found;
    if (found == Availability::kOtherSize) {
      fail("rank ", from, " exposes '", key, "' in another size than the ", into.nbytes(),
           " bytes that rank ", world_.rank(), " expects (it was waiting for ", what, ")");
    }
    return found == Availability::kThere;
  }

  void serve(std::span<const Request> requests, const std::any& attachment) override {
    std::deque<InFlightMessage> in_flight;
    chunked_->run([&] {
      for (const Request& request : requests) {
        OwnRequest* own = request.rank == world_.rank() ? own_request_of(attachment) : nullptr;
        if (own != nullptr) own->ready.order_before_current();
        auto header = decode<P2PHeader>(request.payload);
        if (request.label == kGetLabel) {
          serve_get(request.rank, header, own);
        } else {
          lay_out(in_flight.emplace_back(InFlightMessage{request.rank, std::move(header)}), own);
        }
      }
      move(in_flight);
      for (InFlightMessage& each : in_flight) {
        if (each.header.peer != world_.rank() || each.header.bytes <= kLargestInlineText) continue;
        each.header.text.resize(each.header.bytes);
        bytes_over(each.header.text).copy_(each.tensors.back());
        each.tensors.pop_back();
      }
    });
    const std::lock_guard lock(mutex_);
    for (auto& [from, header, tensors, pieces] : in_flight) {
      if (header.peer != world_.rank()) continue;
      arrived_.emplace(header.key, P2PMessage{std::move(header.text), std::move(tensors)});
      while (const auto waiting = awaited_.extract(header.key))
        world_.sequencer().complete(waiting.mapped());
    }
  }

 private:
  static OwnRequest* own_request_of(const std::any& attachment) {
    return std::any_cast<const std::shared_ptr<OwnRequest>&>(attachment).get();
  }

  Sequencer::WorkHandle request(const char* label, const P2PHeader& header, P2PMessage message) {
    if (header.peer < 0 || header.peer >= world_.size()) {
      fail("there is no rank ", header.peer, " to exchange '", header.key, "' with");
    }
    return world_.sequencer().enqueue_unordered(
        {RequestKind::kWork, world_.model, label, encode(header)},
        std::make_shared<OwnRequest>(
            OwnRequest{StreamPoint(chunked_->device()), std::move(message)}));
  }

  /// Tensors are freed on the caller's thread and outside any lock, as that may need Python.
  void release_sent() {
    std::vector<Sequencer::WorkHandle> over;
    const std::lock_guard lock(mutex_);
    for (; !sent_.empty() && world_.sequencer().done(sent_.front()); sent_.pop_front()) {
      over.push_back(std::move(sent_.front()));
    }
  }

  /// Each message has another sender, so one exchange takes a chunk of every one, and both ways of
  /// a link are busy.
  void move(std::deque<InFlightMessage>& in_flight) {
    while (std::ranges::any_of(in_flight, [](auto& each) { return !each.pieces.empty(); })) {
      Transfer transfer(world_.size(), at::kByte);
      for (InFlightMessage& each : in_flight) {
        if (each.pieces.empty()) continue;
        const auto [source, target] = std::move(each.pieces.front());
        each.pieces.pop_front();
        if (source.defined()) transfer.send[each.header.peer] = {source};
        transfer.counts[each.from] = target.defined() ? target.numel() : 0;
        transfer.into[each.from] = target;
      }
      chunked_->transport().exchange(transfer);
    }
  }

  void lay_out(InFlightMessage& in_flight, OwnRequest* own) {
    P2PHeader& header = in_flight.header;
    std::vector<at::Tensor> sent =
        own != nullptr ? own->message.tensors : std::vector<at::Tensor>();
    if (header.bytes > kLargestInlineText) {
      header.tensors.push_back({at::kByte, {header.bytes}});
      if (own != nullptr) sent.push_back(bytes_over(own->message.text).to(chunked_->device()));
    }
    const bool receiving = header.peer == world_.rank();
    for (size_t i = 0; i < header.tensors.size(); ++i) {
      if (receiving) in_flight.tensors.push_back(chunked_->allocate(header.tensors[i]));
      if (header.tensors[i].bytes() == 0) continue;
      const at::Tensor source = own != nullptr ? ChunkedTransport::bytes(sent[i]) : at::Tensor();
      const at::Tensor target =
          receiving ? ChunkedTransport::bytes(in_flight.tensors[i]) : at::Tensor();
      if (in_flight.from == header.peer) {
        if (receiving) target.copy_(source);
        continue;
      }
      for (const Range range : split({0, header.tensors[i].bytes()}, chunked_->capacity())) {
        const auto piece = [&](const at::Tensor& all) {
          return all.defined() ? all.narrow(0, range.begin, range.size()) : all;
        };
        in_flight.pieces.emplace_back(piece(source), piece(target));
      }
    }
  }

  /// Gives an undefined tensor unless one of the right size is exposed.
  at::Tensor find_exposed(const P2PHeader& header, Availability& found) {
    std::unique_lock lock(exposures_->mutex);
    const auto place = exposures_->entries.find(header.key);
    const auto entry = place != exposures_->entries.end() ? place->second.lock() : nullptr;
    lock.unlock();
    if (!entry) return {};
    const bool fits = static_cast<int64_t>(entry->bytes.nbytes()) == header.bytes;
    found = fits ? Availability::kThere : Availability::kOtherSize;
    entry->ready.order_before_current();
    return fits ? ChunkedTransport::bytes(entry->bytes) : at::Tensor();
  }

  // Only the holder knows whether the tensor is exposed. Saying so with every chunk, and sending
  // padding if it is not, spares the usual case an exchange.
  void serve_get(int reader, const P2PHeader& header, OwnRequest* own) {
    constexpr int64_t kHead = ChunkedTransport::kSpareBytes;
    const int holder = header.peer;
    const bool holding = holder == world_.rank();
    Availability found = Availability::kMissing;
    const at::Tensor source = holding ? find_exposed(header, found) : at::Tensor();
    const at::Tensor target =
        own != nullptr ? ChunkedTransport::bytes(own->message.tensors.front()) : at::Tensor();
    if (holder == reader) {
      if (source.defined()) target.copy_(source);
      if (own != nullptr) own->found = found;
      return;
    }
    std::vector<Range> ranges = split({0, header.bytes}, chunked_->capacity());
    if (ranges.empty()) ranges.emplace_back();
    for (const Range range : ranges) {
      Transfer transfer(world_.size(), at::kByte);
      if (holding) {
        const at::Tensor head = at::full({kHead}, static_cast<int>(found),
                                         at::TensorOptions(at::kByte).device(chunked_->device()));
        transfer.send[reader] = {head, source.defined()
                                           ? source.narrow(0, range.begin, range.size())
                                           : head[0].expand({range.size()})};
      }
      if (own != nullptr) transfer.counts[holder] = kHead + range.size();
      const at::Tensor received = chunked_->transport().exchange(transfer)[holder];
      if (own == nullptr) continue;
      if (range.begin == 0) own->found = static_cast<Availability>(received[0].item<uint8_t>());
      if (own->found != Availability::kThere) continue;
      target.narrow(0, range.begin, range.size()).copy_(received.narrow(0, kHead, range.size()));
    }
  }

  Communicator world_;
  std::shared_ptr<ChunkedTransport> chunked_;
  std::shared_ptr<Exposures> exposures_ = std::make_shared<Exposures>();
  std::mutex mutex_;
  std::deque<Sequencer::WorkHandle> sent_;
  std::multimap<std::string, P2PMessage> arrived_;
  std::multimap<std::string, Sequencer::WorkHandle> awaited_;
};

}  // namespace

std::shared_ptr<P2P> make_p2p(const Communicator& world,
                              std::shared_ptr<ChunkedTransport> chunked) {
  return register_service(world, std::make_shared<SequencedP2P>(world, std::move(chunked)));
}

}  // namespace aliquot
