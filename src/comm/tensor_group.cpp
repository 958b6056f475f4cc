#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>

#include "base/sizes.h"
#include "comm/services.h"
#include "internals/keys.h"
#include "memory/phase.h"

namespace aliquot {
namespace {

/// The caller's dispatch modes and autograd see nothing while this lives.
class AsOnNewThread {
  ForcedKeys keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

struct Collective {
  bool summed = false;
  TensorHeader header;

  auto fields() { return std::tie(summed, header); }
};

struct CollectiveTensors {
  StreamPoint ready;
  at::Tensor own;
  std::vector<at::Tensor> results = {};
  /// Why the ranks' tensors do not match, or empty. Equal on all ranks.
  std::string mismatch = {};
};

void add_in_order(at::Tensor out, const std::vector<at::Tensor>& terms) {
  // Torch adds two half-precision numbers in fp32 itself.
  if (terms.size() == 2 || !c10::isReducedFloatingType(out.scalar_type())) {
    at::add_out(out, terms[0], terms[1]);
    for (size_t i = 2; i < terms.size(); ++i) out.add_(terms[i]);
    return;
  }
  const at::Tensor total = terms[0].to(at::kFloat);
  for (size_t i = 1; i < terms.size(); ++i) total.add_(terms[i]);
  out.copy_(total);
}

class SequencedTensorGroup final : public TensorGroup, public Service {
 public:
  SequencedTensorGroup(const Communicator& communicator, std::shared_ptr<ChunkedTransport> chunked)
      : communicator_(communicator), chunked_(std::move(chunked)) {}

  int rank() const override { return communicator_.rank(); }
  int size() const override { return communicator_.size(); }

  at::Tensor all_reduce(const at::Tensor& tensor, const std::string& call) override {
    return join(tensor, true, call).front();
  }
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor, const std::string& call) override {
    std::vector<at::Tensor> results = join(tensor, false, call);
    for (const at::Tensor& result : results) chunked_->record_use(result);
    return results;
  }
  std::vector<std::string> all_gather(const std::string& text, const std::string& call) override {
    return communicator_.all_gather_object(call, text);
  }

  void serve(std::span<const Request> requests, const std::any& attachment) override {
    auto& tensors = *std::any_cast<const std::shared_ptr<CollectiveTensors>&>(attachment);
    const auto all =
        transformed(requests, [](const Request& each) { return decode<Collective>(each.payload); });
    tensors.mismatch = find_mismatch(all);
    if (!tensors.mismatch.empty()) return;
    chunked_->run([&] {
      tensors.ready.order_before_current();
      all.front().summed ? sum(tensors) : gather(all, tensors);
    });
  }

 private:
  std::vector<at::Tensor> join(const at::Tensor& tensor, bool summed, const std::string& call) {
    std::shared_ptr<CollectiveTensors> tensors;
    {
      const AsOnNewThread plain;
      const at::Tensor own = tensor.variable_data().resolve_conj().resolve_neg().contiguous();
      std::vector<at::Tensor> results;
      if (summed) results = {at::empty(own.sizes(), own.options())};
      tensors = std::make_shared<CollectiveTensors>(
          CollectiveTensors{StreamPoint(chunked_->device()), own, std::move(results)});
    }
    const std::string payload = encode(Collective{summed, header_of(tensor)});
    const Phase phase(Lane::kEngine, Activity::kWait, "wait");
    communicator_.wait(communicator_.sequencer().enqueue(
                           {RequestKind::kCollective, communicator_.model, call, payload}, tensors),
                       "the other ranks in " + call);
    if (!tensors->mismatch.empty()) {
      fail("the ranks differ in ", call, ": ", tensors->mismatch,
           "; tensor-parallel ranks must run the same code on the same batch");
    }
    return std::move(tensors->results);
  }

  std::string find_mismatch(const std::vector<Collective>& all) const {
    const auto describe = [&](size_t rank) {
      return concat("rank ", communicator_.job_ranks()[rank],
                    all[rank].summed ? " sums " : " gathers ", all[rank].header.type,
                    at::IntArrayRef(all[rank].header.sizes));
    };
    for (size_t rank = 1; rank < all.size(); ++rank) {
      const TensorHeader& first = all[0].header;
      const TensorHeader& other = all[rank].header;
      const bool fits = all[0].summed
                            ? other == first
                            : other.type == first.type || other.bytes() == 0 || first.bytes() == 0;
      if (!fits || all[rank].summed != all[0].summed) {
        return concat(describe(0), ", but ", describe(rank));
      }
    }
    return "";
  }

  void gather(const std::vector<Collective>& all, CollectiveTensors& tensors) {
    int64_t most = 0;
    for (int peer = 0; peer < size(); ++peer) {
      const TensorHeader& header = all[peer].header;
      tensors.results.push_back(peer == rank() ? tensors.own : chunked_->allocate(header));
      most = std::max(most, header.bytes());
    }
    const std::vector<at::Tensor> bytes = transformed(tensors.results, ChunkedTransport::bytes);
    for (const Range range : split({0, most}, chunked_->capacity())) {
      spread(transformed(bytes, [&](auto& each) { return each.slice(0, range.begin, range.end); }));
    }
  }

  /// All-gathers `pieces`, which may be empty, in place.
  void spread(const std::vector<at::Tensor>& pieces) {
    Transfer transfer(size(), pieces.front().scalar_type());
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      if (pieces[rank()].numel() > 0) transfer.send[peer] = {pieces[rank()]};
      transfer.counts[peer] = pieces[peer].numel();
      if (pieces[peer].numel() > 0) transfer.into[peer] = pieces[peer];
    }
    chunked_->transport().exchange(transfer);
  }

  // Two ranks both sum everything, which sends no more than halves would and takes one exchange.
  // More ranks reduce-scatter and then all-gather.
  void sum(const CollectiveTensors& tensors) {
    const at::Tensor own = tensors.own.view({-1});
    const at::Tensor out = tensors.results.front().view({-1});
    const int64_t most = chunked_->capacity() / own.element_size() / size() * size();
    for (const Range range : split({0, own.numel()}, most)) {
      const auto part_of = [&](const at::Tensor& flat, int owner) {
        if (size() == 2) return flat.slice(0, range.begin, range.end);
        const auto bound = [&](int at) { return range.begin + range.size() * at / size(); };
        return flat.slice(0, bound(owner), bound(owner + 1));
      };
      const at::Tensor mine = part_of(own, rank());
      Transfer transfer(size(), own.scalar_type());
      std::vector<at::Tensor> totals(size());
      for (int peer = 0; peer < size(); ++peer) {
        totals[peer] = part_of(out, peer);
        if (peer == rank()) continue;
        if (totals[peer].numel() > 0) transfer.send[peer] = {part_of(own, peer)};
        transfer.counts[peer] = mine.numel();
      }
      std::vector<at::Tensor> terms = chunked_->transport().exchange(transfer);
      terms[rank()] = mine;
      if (mine.numel() > 0) add_in_order(totals[rank()], terms);
      if (size() > 2) spread(totals);
    }
  }

  Communicator communicator_;
  std::shared_ptr<ChunkedTransport> chunked_;
};

}  // namespace

std::shared_ptr<TensorGroup> make_tensor_group(const Communicator& communicator,
                                               std::shared_ptr<ChunkedTransport> chunked) {
  return register_service(communicator,
                          std::make_shared<SequencedTensorGroup>(communicator, std::move(chunked)));
}

}  // namespace aliquot
