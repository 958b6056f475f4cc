#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <condition_variable>
#include <deque>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/codec.h"
#include "comm/c10d.h"
#include "comm/private_sockets.h"

namespace aliquot {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A receiver must know a message's size, so the first frame has a fixed one. It holds the length,
/// and what does not fit follows in a second.
constexpr size_t kFrameBytes = 512;

class GlooControlChannel final : public ControlChannel {
 public:
  explicit GlooControlChannel(BackendPtr gloo)
      : gloo_(std::move(gloo)), receiving_(gloo_->getSize()) {}
  ~GlooControlChannel() override { stop(); }

  // A thread for each peer, since a receive from any rank is not told when one of them dies.
  void start(Listener& listener) override {
    for (int peer = 0; peer < gloo_->getSize(); ++peer) {
      if ((peer == 0) == (gloo_->getRank() == 0)) continue;
      threads_.emplace_back([this, peer, &listener] { listen(peer, listener); });
    }
    threads_.emplace_back([this] { finish_sends(); });
  }

  void send(int to, const std::string& message) override {
    std::string text = encode(message);
    text.resize(std::max(text.size(), kFrameBytes));
    const std::string_view whole = text;
    const std::lock_guard lock(mutex_);
    for (const std::string_view frame : {whole.substr(0, kFrameBytes), whole.substr(kFrameBytes)}) {
      if (frame.empty() || stopping_) continue;
      std::vector<at::Tensor> tensors{at::empty({std::ssize(frame)}, at::kByte)};
      frame.copy(static_cast<char*>(tensors[0].data_ptr()), frame.size());
      try {
        sending_.push_back(gloo_->send(tensors, to, 0));
      } catch (const std::exception&) {
        return;  // The thread that listens to `to` reports it.
      }
    }
    changed_.notify_all();
  }

  void stop() override {
    {
      std::unique_lock lock(mutex_);
      if (stopping_) return;
      changed_.wait_for(lock, std::chrono::seconds(1), [&] { return sending_.empty(); });
      stopping_ = true;
      for (const WorkPtr& work : sending_) work->abort();
      for (const WorkPtr& work : receiving_) {
        if (work) work->abort();
      }
      changed_.notify_all();
    }
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  /// Appends one frame to `text`. False if the channel is stopping.
  bool receive(int from, size_t bytes, std::string& text) {
    std::vector<at::Tensor> tensors{at::empty({static_cast<int64_t>(bytes)}, at::kByte)};
    std::unique_lock lock(mutex_);
    if (stopping_) return false;
    const WorkPtr work = receiving_[from] = gloo_->recv(tensors, from, 0);
    lock.unlock();
    if (!work->wait(kGlooForever)) return false;
    text.append(static_cast<const char*>(tensors[0].data_ptr()), bytes);
    return true;
  }

  void listen(int from, Listener& listener) {
    try {
      for (std::string text; receive(from, kFrameBytes, text); text.clear()) {
        const size_t bytes = sizeof(uint64_t) + decode<uint64_t>(text);
        if (bytes > kFrameBytes && !receive(from, bytes - kFrameBytes, text)) return;
        listener.on_message(from, decode<std::string>(text));
      }
    } catch (const std::exception&) {
      listener.on_closed(from);
    }
  }

  /// A send's buffer must live until it has gone, and only waiting tells when that is.
  void finish_sends() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stopping_ || !sending_.empty(); });
      if (stopping_) return;
      const WorkPtr work = sending_.front();
      lock.unlock();
      bool over = true;
      try {
        over = work->wait(kGlooForever);
      } catch (const std::exception&) {
        // The thread that listens to that rank reports it.
      }
      lock.lock();
      if (over) sending_.pop_front();
      changed_.notify_all();
    }
  }

  BackendPtr gloo_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<WorkPtr> sending_;
  std::vector<WorkPtr> receiving_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

/// Gloo may be set to connect two ranks only when they first talk.
void greet_rank_0(c10d::Backend& gloo) {
  std::vector<at::Tensor> byte{at::zeros({1}, at::kByte)};
  if (gloo.getRank() != 0) gloo.send(byte, 0, 0)->wait();
  for (int peer = 1; gloo.getRank() == 0 && peer < gloo.getSize(); ++peer) {
    gloo.recv(byte, peer, 0)->wait();
  }
}

}  // namespace

std::unique_ptr<ControlChannel> make_gloo_control_channel(const StorePtr& store, int rank, int size,
                                                          Seconds timeout) {
  BackendPtr gloo;
  keep_connections_from_children([&] {
    gloo = connect_gloo(store, rank, size, timeout);
    greet_rank_0(*gloo);
  });
  return std::make_unique<GlooControlChannel>(std::move(gloo));
}

}  // namespace aliquot
