#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "base/sizes.h"
#include "comm/services.h"

namespace aliquot {
namespace {

constexpr const char* kSendParcel = "send";
constexpr const char* kFetchOffer = "fetch";
/// A text up to this size goes in the note, which saves an exchange. All ranks see notes.
constexpr int64_t kLargestTextInNote = 8 * kKiB;

struct Docket {
  /// The receiver of a parcel, or the holder of an offer.
  int peer = 0;
  std::string key;
  /// Of the text, or of the offer.
  int64_t bytes = 0;
  std::string text = {};
  std::vector<Cargo> tensors = {};

  auto fields() { return std::tie(peer, key, bytes, text, tensors); }
};

enum class Availability : uint8_t { kMissing, kThere, kOtherSize };

struct Errand {
  StreamPoint ready;
  Parcel parcel;
  Availability found = Availability::kMissing;
};

/// A parcel on its way, as any rank sees it.
struct Consignment {
  int from = 0;
  Docket docket;
  /// At the receiver: the parcel, and its long text on the device.
  Parcel parcel = {};
  at::Tensor text = {};
  /// One for each exchange: the source and the target, each defined at its own end.
  std::deque<std::pair<at::Tensor, at::Tensor>> pieces = {};
};

at::Tensor bytes_over(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

struct Offers {
  struct Entry {
    StreamPoint ready;
    at::Tensor bytes;
  };

  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Entry>> entries;
};

class WiredCourier final : public Courier, public Service {
 public:
  WiredCourier(const Channel& world, std::shared_ptr<Carrier> carrier)
      : world_(world), carrier_(std::move(carrier)) {}

  void send(int to, const std::string& key, Parcel parcel) override {
    release_sent();
    Docket docket{to, key, std::ssize(parcel.text)};
    if (docket.bytes <= kLargestTextInNote) docket.text = std::move(parcel.text);
    docket.tensors.reserve(parcel.tensors.size());
    for (const at::Tensor& tensor : parcel.tensors) docket.tensors.push_back(cargo_of(tensor));
    const auto ticket = request(kSendParcel, docket, std::move(parcel));
    const std::lock_guard lock(mutex_);
    sent_.push_back(ticket);
  }

  Parcel receive(const std::string& key, std::string_view what) override {
    while (true) {
      if (std::optional<Parcel> parcel = poll(key)) return std::move(*parcel);
      const auto ticket = std::make_shared<Sequencer::Receipt>();
      {
        const std::lock_guard lock(mutex_);
        if (arrived_.contains(key)) continue;
        awaited_.emplace(key, ticket);
      }
      world_.wait(ticket, what);
    }
  }

  std::optional<Parcel> poll(const std::string& key) override {
    release_sent();
    const std::lock_guard lock(mutex_);
    const auto found = arrived_.lower_bound(key);
    if (found == arrived_.end() || found->first != key) return std::nullopt;
    for (const at::Tensor& tensor : found->second.tensors) carrier_->hand_over(tensor);
    return std::move(arrived_.extract(found).mapped());
  }

  void flush(std::string_view what) override {
    Sequencer::Ticket last;
    {
      const std::lock_guard lock(mutex_);
      if (sent_.empty()) return;
      last = sent_.back();
    }
    world_.wait(last, what);
    release_sent();
  }

  std::shared_ptr<void> offer(const std::string& key, at::Tensor bytes) override {
    const auto withdraw = [offers = offers_, key](Offers::Entry* entry) {
      const std::unique_ptr<Offers::Entry> freed_last(entry);
      const std::lock_guard lock(offers->mutex);
      const auto found = offers->entries.find(key);
      if (found != offers->entries.end() && found->second.expired()) offers->entries.erase(found);
    };
    const std::shared_ptr<Offers::Entry> entry(
        new Offers::Entry{StreamPoint(carrier_->device()), std::move(bytes)}, withdraw);
    const std::lock_guard lock(offers_->mutex);
    offers_->entries[key] = entry;
    return entry;
  }

  bool fetch(int from, const std::string& key, const at::Tensor& into,
             std::string_view what) override {
    if (!into.is_contiguous()) fail("'", key, "' cannot be fetched into a tensor with gaps");
    const auto ticket =
        request(kFetchOffer, {from, key, static_cast<int64_t>(into.nbytes())}, {{}, {into}});
    world_.wait(ticket, what);
    const Availability found = errand_of(ticket->attachment)->found;
    if (found == Availability::kOtherSize) {
      fail("rank ", from, " offers '", key, "' in another size than the ", into.nbytes(),
           " bytes that rank ", world_.rank(), " expects (it was waiting for ", what, ")");
    }
    return found == Availability::kThere;
  }

  void serve(std::span<const Note> notes, const std::any& attachment) override {
    std::deque<Consignment> consignments;
    carrier_->run([&] {
      for (const Note& note : notes) {
        Errand* own = note.rank == world_.rank() ? errand_of(attachment) : nullptr;
        if (own != nullptr) own->ready.order_before_current();
        auto docket = decode<Docket>(note.payload);
        if (note.label == kFetchOffer) {
          serve_fetch(note.rank, docket, own);
        } else {
          lay_out(consignments.emplace_back(Consignment{note.rank, std::move(docket)}), own);
        }
      }
      move(consignments);
      for (Consignment& each : consignments) {
        if (each.text.defined() && !each.text.is_cpu())
          bytes_over(each.parcel.text).copy_(each.text);
      }
    });
    for (Consignment& each : consignments) {
      if (each.docket.peer == world_.rank()) deliver(each.docket.key, std::move(each.parcel));
    }
  }

 private:
  static Errand* errand_of(const std::any& attachment) {
    return std::any_cast<const std::shared_ptr<Errand>&>(attachment).get();
  }

  Sequencer::Ticket request(const char* label, const Docket& docket, Parcel parcel) {
    if (docket.peer < 0 || docket.peer >= world_.size()) {
      fail("there is no rank ", docket.peer, " to exchange '", docket.key, "' with");
    }
    return world_.sequencer().request(
        {NoteKind::kWork, world_.model, label, encode(docket)},
        std::make_shared<Errand>(Errand{StreamPoint(carrier_->device()), std::move(parcel)}));
  }

  /// Tensors end on the caller's thread and outside any lock: freeing one may need Python.
  void release_sent() {
    std::vector<Sequencer::Ticket> over;
    const std::lock_guard lock(mutex_);
    for (; !sent_.empty() && world_.sequencer().done(sent_.front()); sent_.pop_front()) {
      over.push_back(std::move(sent_.front()));
    }
  }

  void deliver(const std::string& key, Parcel parcel) {
    const std::lock_guard lock(mutex_);
    arrived_.emplace(key, std::move(parcel));
    while (const auto waiting = awaited_.extract(key))
      world_.sequencer().complete(waiting.mapped());
  }

  /// Each has another sender, so one exchange takes a piece of every one, and both ways of a link
  /// are busy.
  void move(std::deque<Consignment>& consignments) {
    while (std::ranges::any_of(consignments, [](auto& each) { return !each.pieces.empty(); })) {
      Transfer transfer(world_.size(), at::kByte);
      for (Consignment& each : consignments) {
        if (each.pieces.empty()) continue;
        const auto [source, target] = std::move(each.pieces.front());
        each.pieces.pop_front();
        if (source.defined()) transfer.send[each.docket.peer] = {source};
        transfer.counts[each.from] = target.defined() ? target.numel() : 0;
        transfer.into[each.from] = target;
      }
      carrier_->wire().exchange(transfer);
    }
  }

  void lay_out(Consignment& consignment, Errand* own) {
    Docket& docket = consignment.docket;
    Parcel& parcel = consignment.parcel;
    const bool receiving = docket.peer == world_.rank();
    const auto add = [&](int64_t bytes, const at::Tensor& source, const at::Tensor& target) {
      if (consignment.from == docket.peer) {
        if (receiving) target.copy_(source);
        return;
      }
      for (const Range range : split({0, bytes}, carrier_->capacity())) {
        const auto piece = [&](const at::Tensor& all) {
          return all.defined() ? all.narrow(0, range.begin, range.size()) : all;
        };
        consignment.pieces.emplace_back(piece(source), piece(target));
      }
    };
    parcel.text = std::move(docket.text);
    if (docket.bytes > kLargestTextInNote) {
      const at::Device device = carrier_->device();
      parcel.text.resize(receiving ? docket.bytes : 0);
      if (receiving) consignment.text = bytes_over(parcel.text).to(device);
      add(docket.bytes, own != nullptr ? bytes_over(own->parcel.text).to(device) : at::Tensor(),
          consignment.text);
    }
    for (size_t i = 0; i < docket.tensors.size(); ++i) {
      if (receiving) parcel.tensors.push_back(carrier_->allocate(docket.tensors[i]));
      if (docket.tensors[i].bytes() == 0) continue;
      add(docket.tensors[i].bytes(),
          own != nullptr ? Carrier::bytes(own->parcel.tensors[i]) : at::Tensor(),
          receiving ? Carrier::bytes(parcel.tensors[i]) : at::Tensor());
    }
  }

  /// Undefined unless it is there.
  at::Tensor find_offer(const Docket& docket, Availability& found) {
    std::shared_ptr<Offers::Entry> entry;
    {
      const std::lock_guard lock(offers_->mutex);
      const auto place = offers_->entries.find(docket.key);
      if (place != offers_->entries.end()) entry = place->second.lock();
    }
    if (!entry) return {};
    const bool fits = static_cast<int64_t>(entry->bytes.nbytes()) == docket.bytes;
    found = fits ? Availability::kThere : Availability::kOtherSize;
    entry->ready.order_before_current();
    return fits ? Carrier::bytes(entry->bytes) : at::Tensor();
  }

  // Only the holder knows whether there is an offer. Saying so with every piece, and sending
  // padding if there is none, spares the usual case an exchange.
  void serve_fetch(int asker, const Docket& docket, Errand* own) {
    constexpr int64_t kHead = Carrier::kSpareBytes;
    const int holder = docket.peer;
    const bool holding = holder == world_.rank();
    Availability found = Availability::kMissing;
    const at::Tensor source = holding ? find_offer(docket, found) : at::Tensor();
    const at::Tensor target =
        own != nullptr ? Carrier::bytes(own->parcel.tensors.front()) : at::Tensor();
    if (holder == asker) {
      if (source.defined()) target.copy_(source);
      if (own != nullptr) own->found = found;
      return;
    }
    std::vector<Range> ranges = split({0, docket.bytes}, carrier_->capacity());
    if (ranges.empty()) ranges.emplace_back();
    for (const Range range : ranges) {
      Transfer transfer(world_.size(), at::kByte);
      if (holding) {
        const at::Tensor head = at::full({kHead}, static_cast<int>(found),
                                         at::TensorOptions(at::kByte).device(carrier_->device()));
        transfer.send[asker] = {head, source.defined() ? source.narrow(0, range.begin, range.size())
                                                       : head[0].expand({range.size()})};
      }
      if (own != nullptr) transfer.counts[holder] = kHead + range.size();
      const at::Tensor received = carrier_->wire().exchange(transfer)[holder];
      if (own == nullptr) continue;
      if (range.begin == 0) own->found = static_cast<Availability>(received[0].item<uint8_t>());
      if (own->found != Availability::kThere) continue;
      target.narrow(0, range.begin, range.size()).copy_(received.narrow(0, kHead, range.size()));
    }
  }

  Channel world_;
  std::shared_ptr<Carrier> carrier_;
  std::shared_ptr<Offers> offers_ = std::make_shared<Offers>();
  std::mutex mutex_;
  std::deque<Sequencer::Ticket> sent_;
  std::multimap<std::string, Parcel> arrived_;
  std::multimap<std::string, Sequencer::Ticket> awaited_;
};

}  // namespace

std::shared_ptr<Courier> make_courier(const Channel& world, std::shared_ptr<Carrier> carrier) {
  return enlist(world, std::make_shared<WiredCourier>(world, std::move(carrier)));
}

}  // namespace aliquot
