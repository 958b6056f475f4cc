#include "collectives.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>
#include <aliquot/backend.h>
#include <c10/core/DeviceGuard.h>

#include "allocators.h"
#include "comm/c10d.h"
#include "places.h"
#include "queues.h"

namespace late {
namespace {

using WorkHandle = c10::intrusive_ptr<c10d::Work>;
using TensorVector = std::vector<at::Tensor>;

/// Over all back ends of the process.
struct Launches {
  std::mutex mutex;
  /// By a rank's number in the job: the collectives that it shares with this rank.
  std::map<uint64_t, int64_t> shared_with;
  /// The end of the last collective, or group of transfers. They run one at a time, as NCCL's may.
  Clock last{};
  std::atomic<int64_t> open_backends = 0;

  static Launches& get() {
    static auto* const kLaunches = new Launches();
    return *kLaunches;
  }

  /// Counts one on these ranks, and gives its number among those shared with each.
  std::vector<int64_t> add(const std::vector<uint64_t>& ranks) {
    const std::lock_guard lock(mutex);
    std::vector<int64_t> numbers;
    numbers.reserve(ranks.size());
    for (const uint64_t rank : ranks) numbers.push_back(++shared_with[rank]);
    return numbers;
  }
};

/// Like NCCL's, it keeps its tensors only until a stream has been ordered after it.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(c10::Stream stream, TensorVector tensors, bool blocks_host)
      : stream_(stream), end_(mark(stream)), kept_(std::move(tensors)), blocks_host_(blocks_host) {}
  ~QueuedWork() override {
    for (const at::Tensor& tensor : kept_) {
      device_allocator().recordStream(tensor.storage().data_ptr(), stream_);
    }
  }

  bool isCompleted() override { return reached(end_, Wait::kQuery); }
  void synchronize() override {
    order_after(current_stream(stream_.device()), end_);
    kept_.clear();
  }
  bool wait(std::chrono::milliseconds) override {
    synchronize();
    if (blocks_host_) wait_for(end_, Wait::kStream);
    return true;
  }

 private:
  c10::Stream stream_;
  Clock end_;
  TensorVector kept_;
  bool blocks_host_;
};

/// Shared with queued work, which may outlive the back end.
class GlooLink {
 public:
  explicit GlooLink(c10::intrusive_ptr<c10d::Backend> backend) : gloo(std::move(backend)) {}

  void exchange(const TensorVector& from, const TensorVector& to) {
    const int rank = gloo->getRank();
    std::vector<WorkHandle> works;
    for (int peer = 0; peer < gloo->getSize(); ++peer) {
      if (peer == rank) continue;
      TensorVector incoming{to[peer]};
      TensorVector outgoing{from[peer]};
      if (to[peer].numel() > 0) works.push_back(gloo->recv(incoming, peer, 0));
      if (from[peer].numel() > 0) works.push_back(gloo->send(outgoing, peer, 0));
    }
    to[rank].view(-1).copy_(from[rank].view(-1));
    finish(works);
  }

  void finish(const std::vector<WorkHandle>& works) {
    {
      const std::lock_guard lock(mutex_);
      transfers_ = works;
    }
    for (const WorkHandle& work : works) {
      TORCH_CHECK(!aborted_ && work->wait(), "the back end was aborted");
    }
  }

  /// Sums each rank's part for this one into `out`. Like a ring, it starts after this rank.
  void sum(const TensorVector& parts, const at::Tensor& out) {
    TensorVector terms;
    for (size_t peer = 0; peer < parts.size(); ++peer) terms.push_back(at::empty_like(out));
    exchange(parts, terms);
    std::rotate(terms.begin(), terms.begin() + gloo->getRank() + 1, terms.end());
    for (size_t i = 1; i < terms.size(); ++i) terms.front().add_(terms[i]);
    out.copy_(terms.front());
  }

  /// Every rank must give each other the number that it gets from it.
  bool compare_order(const char* name, const std::vector<int64_t>& numbers) {
    const at::Tensor own = at::tensor(numbers);
    const at::Tensor theirs = own.clone();
    exchange(own.split(1), theirs.split(1));
    if (!own.equal(theirs)) {
      report(c10::str("two ranks launch ", name, " and another collective in different orders"));
    }
    return own.equal(theirs);
  }

  void abort() {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    for (const WorkHandle& work : transfers_) work->abort();
  }

  const c10::intrusive_ptr<c10d::Backend> gloo;

 private:
  std::mutex mutex_;
  std::vector<WorkHandle> transfers_;
  std::atomic<bool> aborted_ = false;
};

class QueuedBackend final : public c10d::Backend {
 public:
  QueuedBackend(const c10::intrusive_ptr<c10d::Backend>& gloo, const std::vector<int64_t>& ranks)
      : Backend(gloo->getRank(), gloo->getSize()), link_(std::make_shared<GlooLink>(gloo)) {
    options_->timeout = gloo->getBackendOptions()->timeout;
    options_->global_ranks_in_group.assign(ranks.begin(), ranks.end());
    ++Launches::get().open_backends;
  }
  QueuedBackend(const QueuedBackend&) = delete;
  QueuedBackend& operator=(const QueuedBackend&) = delete;
  ~QueuedBackend() override { close(); }

  // NOLINTNEXTLINE(readability-const-return-type): as torch declares it
  const std::string getBackendName() const override { return "late"; }
  void setSequenceNumberForGroup() override {}
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

  void eagerConnectSingleDevice(at::Device where) override {
    const c10::DeviceGuard guard(where);
    if (!stream_) stream_ = pool_stream(where, false);
    TORCH_CHECK(where == stream_->device(), "the back end is bound to ", stream_->device(),
                " but an operation was issued on ", where);
  }
  void shutdown() override {
    if (stream_) wait_for(mark(*stream_), Wait::kUnseen);
    close();
  }
  void abort() override {
    link_->abort();
    close();
  }

  WorkHandle send(TensorVector& tensors, int to, int) override {
    if (group_) return add_to_group(group_->sends, tensors, to);
    return queue_transfer("send", tensors, {},
                          [link = link_, to](TensorVector& from, TensorVector&) {
                            link->gloo->send(from, to, kTransferTag)->wait();
                          });
  }

  WorkHandle recv(TensorVector& tensors, int from, int) override {
    if (group_) return add_to_group(group_->receives, tensors, from);
    return queue_transfer("recv", {}, tensors,
                          [link = link_, from](TensorVector&, TensorVector& to) {
                            link->gloo->recv(to, from, kTransferTag)->wait();
                          });
  }

  void startCoalescing() override { group_.emplace(); }

  WorkHandle endCoalescing() override {
    const Group group = std::exchange(group_, std::nullopt).value();
    const auto move = [link = link_, to = group.sends.peers, from = group.receives.peers](
                          TensorVector& sent, TensorVector& received) {
      std::vector<WorkHandle> works;
      for (size_t i = 0; i < from.size() + to.size(); ++i) {
        const bool receiving = i < from.size();
        TensorVector one{receiving ? received[i] : sent[i - from.size()]};
        works.push_back(receiving ? link->gloo->recv(one, from[i], kTransferTag)
                                  : link->gloo->send(one, to[i - from.size()], kTransferTag));
      }
      link->finish(works);
    };
    return queue_in_turn("a group of transfers", group.sends.tensors, group.receives.tensors, move);
  }

  WorkHandle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                  const c10d::ReduceScatterOptions&) override {
    TORCH_CHECK(input.numel() == output.numel() * getSize(), "the slices must be equal");
    return queue(
        "reduce_scatter", {input}, {output}, [link = link_](TensorVector& from, TensorVector& to) {
          link->sum(from.front().view(-1).chunk(link->gloo->getSize()), to.front().view(-1));
        });
  }

  WorkHandle reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    return queue("reduce", {}, tensors,
                 [link = link_, root = options.rootRank](TensorVector&, TensorVector& to) {
                   const at::Tensor flat = to.front().view(-1);
                   TensorVector parts(link->gloo->getSize(), flat.narrow(0, 0, 0));
                   parts[root] = flat;
                   link->sum(parts, parts[link->gloo->getRank()]);
                 });
  }

  WorkHandle alltoall(TensorVector& outputs, TensorVector& inputs,
                      const c10d::AllToAllOptions&) override {
    TORCH_CHECK(std::ssize(inputs) == getSize() && std::ssize(outputs) == getSize(),
                "alltoall takes one tensor for each rank");
    return queue("alltoall", inputs, outputs, [link = link_](TensorVector& from, TensorVector& to) {
      link->exchange(from, to);
    });
  }

  WorkHandle _allgather_base(at::Tensor& output, at::Tensor& input,
                             const c10d::AllgatherOptions&) override {
    TORCH_CHECK(output.numel() == input.numel() * getSize(), "the slices must be equal");
    return queue("allgather", {input}, {output},
                 [link = link_](TensorVector& from, TensorVector& to) {
                   TensorVector parts = to.front().view(-1).chunk(link->gloo->getSize());
                   TensorVector own(parts.size(), from.front().view(-1));
                   link->exchange(own, parts);
                 });
  }

  WorkHandle allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return queue("allreduce", {}, tensors,
                 [link = link_, options](TensorVector&, TensorVector& to) {
                   link->gloo->allreduce(to, options)->wait();
                 });
  }

  WorkHandle broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    const bool root = options.rootRank == getRank();
    return queue("broadcast", root ? tensors : TensorVector(), root ? TensorVector() : tensors,
                 [link = link_, options, root](TensorVector& from, TensorVector& to) {
                   link->gloo->broadcast(root ? from : to, options)->wait();
                 });
  }

  WorkHandle barrier(const c10d::BarrierOptions&) override {
    const auto meet = [link = link_](TensorVector&, TensorVector&) {
      link->gloo->barrier()->wait();
    };
    return queue("barrier", {}, {}, meet, /*blocks_host=*/true);
  }

 private:
  using Move = std::function<void(TensorVector&, TensorVector&)>;
  static constexpr int kTransferTag = 1;

  struct Transfers {
    TensorVector tensors;
    std::vector<int> peers;
  };
  struct Group {
    Transfers sends;
    Transfers receives;
  };

  static WorkHandle add_to_group(Transfers& transfers, const TensorVector& tensors, int peer) {
    transfers.tensors.push_back(tensors.at(0));
    transfers.peers.push_back(peer);
    return nullptr;
  }

  void close() {
    if (!closed_.exchange(true)) --Launches::get().open_backends;
  }

  std::vector<Place> locate(const TensorVector& tensors, std::vector<Bytes>& ranges) {
    std::vector<Place> places;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device().type() == kType && tensor.is_contiguous(),
                  "Tensors must be contiguous and on the late device");
      eagerConnectSingleDevice(tensor.device());
      places.emplace_back(tensor).add_to(ranges);
    }
    return places;
  }

  static TensorVector aliases(const std::vector<Place>& places) {
    TensorVector tensors;
    for (const Place& place : places) tensors.push_back(place.alias());
    return tensors;
  }

  WorkHandle queue(const char* name, TensorVector inputs, const TensorVector& outputs,
                   const Move& move, bool blocks_host = false) {
    const auto numbers = Launches::get().add(options_->global_ranks_in_group);
    // Collectives that are out of order move nothing, as they would never end.
    const auto in_order = std::make_shared<bool>();
    queue_transfer(name, {}, {}, [=, link = link_](TensorVector&, TensorVector&) {
      *in_order = link->compare_order(name, numbers);
    });
    const auto together = [=](TensorVector& from, TensorVector& to) {
      if (*in_order) move(from, to);
    };
    return queue_in_turn(name, std::move(inputs), outputs, together, blocks_host);
  }

  WorkHandle queue_in_turn(const char* name, TensorVector inputs, const TensorVector& outputs,
                           const Move& move, bool blocks_host = false) {
    Launches& launches = Launches::get();
    const std::lock_guard lock(launches.mutex);
    if (stream_) order_after(*stream_, launches.last);
    WorkHandle work = queue_transfer(name, std::move(inputs), outputs, move, blocks_host);
    launches.last = mark(stream_.value());
    return work;
  }

  WorkHandle queue_transfer(const char* name, TensorVector inputs, const TensorVector& outputs,
                            const Move& move, bool blocks_host = false) {
    TORCH_CHECK(!closed_, "the back end has been shut down");
    std::vector<Bytes> reads;
    std::vector<Bytes> writes;
    auto body = [from = locate(inputs, reads), to = locate(outputs, writes), move] {
      TensorVector sources = aliases(from);
      TensorVector targets = aliases(to);
      move(sources, targets);
    };
    const c10::Stream stream = stream_ ? *stream_ : stream_.emplace(pool_stream(device(), false));
    order_after(stream, mark(current_stream(stream.device())));
    launch(stream, name, std::move(reads), std::move(writes), std::move(body));
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    return c10::make_intrusive<QueuedWork>(stream, std::move(inputs), blocks_host);
  }

  std::shared_ptr<GlooLink> link_;
  c10::intrusive_ptr<Options> options_ = c10::make_intrusive<Options>("late");
  /// On the device that it is bound to.
  std::optional<c10::Stream> stream_;
  /// Set while sends and receives are being coalesced.
  std::optional<Group> group_;
  std::atomic<bool> closed_ = false;
};

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): as operators take lists
void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, std::vector<int64_t> ranks,
                 int64_t index) {
  const auto backend = c10::make_intrusive<QueuedBackend>(group->getBackend(c10::kCPU), ranks);
  if (index >= 0) backend->eagerConnectSingleDevice({kType, static_cast<c10::DeviceIndex>(index)});
  group->setBackend(kType, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

void register_with_aliquot() {
  aliquot::register_backend(kType, [](const aliquot::BackendSettings& settings) {
    const aliquot::BackendPtr gloo =
        aliquot::connect_gloo(aliquot::to_shared(settings.store), settings.rank,
                              static_cast<int>(settings.ranks.size()), settings.timeout);
    std::vector<int64_t> ranks(settings.ranks.begin(), settings.ranks.end());
    return c10::make_intrusive<QueuedBackend>(
        c10::intrusive_ptr<c10d::Backend>::reclaim_copy(gloo.get()), ranks);
  });
}

int64_t open_backends() {
  return Launches::get().open_backends;
}

}  // namespace late
