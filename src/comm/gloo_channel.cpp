#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/codec.h"
#include "comm/c10d.h"
#include "comm/private_sockets.h"

namespace aliquot {
namespace {

/// A receiver must know a message's size, so the first frame has a fixed one. It holds the length,
/// and what does not fit follows in a second.
constexpr size_t kFrameBytes = 512;
constexpr int kFirstFrameTag = 0;
constexpr int kRestTag = 1;
constexpr int kAnyPeer = -1;

std::vector<at::Tensor> tensor_over(std::span<std::byte> bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
}

class GlooChannel final : public Channel {
 public:
  /// It has a thread for each of `sources`.
  GlooChannel(BackendPtr gloo, std::vector<int> sources)
      : gloo_(std::move(gloo)), sources_(std::move(sources)) {}
  ~GlooChannel() override { stop(); }

  void start(Listener& listener) override {
    for (const int source : sources_)
      threads_.emplace_back([this, source, &listener] { listen(source, listener); });
    threads_.emplace_back([this] { finish_sends(); });
  }

  void send(int to, const std::string& message, Body body) override {
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
    Sending& sending = sending_.emplace_back(Sending{encode(message)});
    sending.text.resize(std::max(sending.text.size(), kFrameBytes));
    const auto text = std::as_writable_bytes(std::span(sending.text));
    body.parts.insert(body.parts.begin(), {text.first(kFrameBytes), text.subspan(kFrameBytes)});
    try {
      for (const std::span<std::byte> part : body.parts) {
        if (part.empty()) continue;
        std::vector<at::Tensor> tensors = tensor_over(part);
        const int tag = sending.works.empty() ? kFirstFrameTag : kRestTag;
        sending.works.push_back(gloo_->send(tensors, to, tag));
      }
      sending.on_done = std::move(body.on_done);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a listener reports it
    }
    changed_.notify_all();
  }

  void stop() override {
    {
      std::unique_lock lock(mutex_);
      if (stopping_) return;
      changed_.wait_for(lock, std::chrono::seconds(1), [&] { return sending_.empty(); });
      stopping_ = true;
      for (const Sending& sending : sending_) {
        for (const Work& work : sending.works) work->abort();
      }
      for (const auto& [source, work] : receiving_) work->abort();
      changed_.notify_all();
    }
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;
  struct Sending {
    std::string text;
    std::vector<Work> works = {};
    std::function<void()> on_done = nullptr;
  };

  /// On the thread of `source`. Fills `into`, and gives the rank that sent it.
  int receive(int source, int from, int tag, std::span<std::byte> into) {
    if (into.empty()) return from;
    std::vector<at::Tensor> tensors = tensor_over(into);
    std::unique_lock lock(mutex_);
    if (stopping_) fail("the channel has stopped");
    const Work work = receiving_[source] =
        from == kAnyPeer ? gloo_->recvAnysource(tensors, tag) : gloo_->recv(tensors, from, tag);
    lock.unlock();
    if (!work->wait(kGlooForever)) fail("the channel has stopped");
    return from == kAnyPeer ? work->sourceRank() : from;
  }

  void listen(int source, Listener& listener) {
    // Gloo's own thread may still write to it after a receive has been given up.
    std::string& text = [&]() -> std::string& {
      const std::lock_guard lock(mutex_);
      return received_[source];
    }();
    const auto text_from = [&](size_t start) {
      return std::as_writable_bytes(std::span(text)).subspan(start);
    };
    try {
      while (true) {
        text.resize(kFrameBytes);
        const int from = receive(source, source, kFirstFrameTag, text_from(0));
        text.resize(std::max(kFrameBytes, sizeof(uint64_t) + decode<uint64_t>(text)));
        receive(source, from, kRestTag, text_from(kFrameBytes));
        const Body body = listener.on_message(from, decode<std::string>(text));
        for (const std::span<std::byte> part : body.parts) receive(source, from, kRestTag, part);
        if (body.on_done) body.on_done();
      }
    } catch (const std::exception&) {
      if (source != kAnyPeer && !stopping_) listener.on_closed(source);
    }
  }

  /// A send's buffer must live until it has gone, and only waiting tells when that is.
  void finish_sends() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stopping_ || !sending_.empty(); });
      if (stopping_) return;
      const Sending& oldest = sending_.front();
      lock.unlock();
      try {
        for (const Work& work : oldest.works) {
          if (!work->wait(kGlooForever)) return;
        }
        if (oldest.on_done) oldest.on_done();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a listener reports it
      }
      lock.lock();
      sending_.pop_front();
      changed_.notify_all();
    }
  }

  BackendPtr gloo_;
  const std::vector<int> sources_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Sending> sending_;
  std::map<int, std::string> received_;
  std::map<int, Work> receiving_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

/// A connection for each direction. Gloo sends once the receiver has said that it is ready, and on
/// a single connection that word would wait behind the receiver's own tensors.
class DuplexChannel final : public Channel {
 public:
  DuplexChannel(int rank, std::unique_ptr<Channel> up, std::unique_ptr<Channel> down)
      : rank_(rank), up_(std::move(up)), down_(std::move(down)) {}

  void start(Listener& listener) override {
    up_->start(listener);
    down_->start(listener);
  }
  void send(int to, const std::string& message, Body body) override {
    (to > rank_ ? up_ : down_)->send(to, message, std::move(body));
  }
  void stop() override {
    up_->stop();
    down_->stop();
  }

 private:
  const int rank_;
  const std::unique_ptr<Channel> up_;
  const std::unique_ptr<Channel> down_;
};

/// Makes the connections that are lazy.
void greet(c10d::Backend& gloo, const std::vector<int>& peers) {
  std::vector<at::Tensor> byte{at::zeros({1}, at::kByte)};
  for (const int peer : peers) {
    if (peer < gloo.getRank()) gloo.send(byte, peer, kRestTag)->wait();
    if (peer > gloo.getRank()) gloo.recv(byte, peer, kRestTag)->wait();
  }
}

}  // namespace

std::unique_ptr<Channel> make_gloo_channel(const StorePtr& store, int rank, int size,
                                           const std::vector<int>& peers, Closures closures,
                                           Seconds timeout) {
  const bool reported = closures == Closures::kReported;
  const auto connect = [&](const char* name) {
    BackendPtr gloo;
    keep_connections_from_children([&] {
      gloo = connect_gloo(prefix_store(store, name), rank, size, timeout,
                          reported ? Connections::kLazy : Connections::kAll);
      greet(*gloo, peers);
    });
    // A receive from any rank is not told when one of them dies.
    return std::make_unique<GlooChannel>(std::move(gloo), reported ? peers : std::vector{kAnyPeer});
  };
  std::unique_ptr<Channel> first = connect("up");
  if (reported) return first;
  return std::make_unique<DuplexChannel>(rank, std::move(first), connect("down"));
}

}  // namespace aliquot
