#include "collectives.h"

#include "allocators.h"
#include "places.h"
#include "queues.h"

namespace late {
namespace {

using WorkHandle = c10::intrusive_ptr<c10d::Work>;
using TensorVector = std::vector<at::Tensor>;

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
    order_after(current_stream(), end_);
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
    {
      const std::lock_guard lock(mutex_);
      transfers_ = works;
    }
    for (const WorkHandle& work : works) {
      TORCH_CHECK(!aborted_ && work->wait(), "the back end was aborted");
    }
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
  explicit QueuedBackend(const c10::intrusive_ptr<c10d::Backend>& gloo)
      : Backend(gloo->getRank(), gloo->getSize()), link_(std::make_shared<GlooLink>(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as torch declares it
  const std::string getBackendName() const override { return "late"; }
  void setSequenceNumberForGroup() override {}
  void abort() override { link_->abort(); }

  WorkHandle alltoall(TensorVector& outputs, TensorVector& inputs,
                      const c10d::AllToAllOptions&) override {
    TORCH_CHECK(std::ssize(inputs) == getSize() && std::ssize(outputs) == getSize(),
                "alltoall takes one tensor for each rank");
    return queue("alltoall", inputs, outputs, [link = link_](TensorVector& from, TensorVector& to) {
      link->exchange(from, to);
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
  static std::vector<Place> locate(const TensorVector& tensors, std::vector<Bytes>& ranges) {
    std::vector<Place> places;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device().type() == kType && tensor.is_contiguous(),
                  "Tensors must be contiguous and on the late device");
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
                   const std::function<void(TensorVector&, TensorVector&)>& move,
                   bool blocks_host = false) {
    std::vector<Bytes> reads;
    std::vector<Bytes> writes;
    auto body = [from = locate(inputs, reads), to = locate(outputs, writes), move] {
      TensorVector sources = aliases(from);
      TensorVector targets = aliases(to);
      move(sources, targets);
    };
    order_after(stream_, mark(current_stream()));
    launch(stream_, name, std::move(reads), std::move(writes), std::move(body));
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    return c10::make_intrusive<QueuedWork>(stream_, std::move(inputs), blocks_host);
  }

  std::shared_ptr<GlooLink> link_;
  c10::Stream stream_ = pool_stream(false);
};

}  // namespace

void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  group->setBackend(kType, c10d::ProcessGroup::BackendType::CUSTOM,
                    c10::make_intrusive<QueuedBackend>(group->getBackend(c10::kCPU)));
}

}  // namespace late
