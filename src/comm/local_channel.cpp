#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "base/codec.h"
#include "base/sizes.h"
#include "comm/channel.h"

namespace aliquot {
namespace {

/// Takes `bytes` off the front of a body's first part, and then drops the parts that are empty.
void advance(Channel::Body& body, size_t bytes) {
  if (bytes > 0) body.parts.front() = body.parts.front().subspan(bytes);
  std::erase_if(body.parts, [](std::span<std::byte> part) { return part.empty(); });
}

class LocalChannel final : public Channel {
 public:
  explicit LocalChannel(LocalLinks links)
      : links_(std::move(links)), unsent_(links_.size()), unread_(links_.size()) {
    if (!wake_) fail("could not make an event descriptor: ", system_message());
  }
  ~LocalChannel() override { stop(); }

  void start(Listener& listener) override {
    thread_ = std::thread([this, &listener] { serve(listener); });
  }

  void send(int to, const std::string& message, Body body) override {
    advance(body, 0);
    std::unique_lock lock(mutex_);
    unsent_[to].push_back({encode(message), std::move(body)});
    flush(to, lock);
    if (!unsent_[to].empty()) ::eventfd_write(wake_.get(), 1);
  }

  void stop() override {
    if (!thread_.joinable()) return;
    {
      std::unique_lock lock(mutex_);
      flushed_.wait_for(lock, std::chrono::seconds(1),
                        [&] { return std::ranges::all_of(unsent_, std::ranges::empty); });
      stopping_ = true;
    }
    ::eventfd_write(wake_.get(), 1);
    thread_.join();
    // A forked child may hold the sockets too, which closing them would not reach.
    for (const Descriptor& link : links_) ::shutdown(link.get(), SHUT_RDWR);
  }

 private:
  /// What is left of a message that is being sent, or what has come of those being received.
  struct Partial {
    std::string text;
    Body body;
  };

  /// Writes what the socket takes without waiting. May let go of the lock meanwhile.
  void flush(size_t to, std::unique_lock<std::mutex>& lock) {
    for (std::deque<Partial>& queue = unsent_[to]; !queue.empty();) {
      auto& [text, body] = queue.front();
      if (text.empty() && body.parts.empty()) {
        const std::function<void()> on_done = std::move(body.on_done);
        queue.pop_front();
        if (!on_done) continue;
        lock.unlock();
        on_done();
        lock.lock();
        continue;
      }
      const auto next = text.empty() ? body.parts.front() : std::as_writable_bytes(std::span(text));
      const ssize_t sent = ::send(links_[to].get(), next.data(), next.size(), MSG_NOSIGNAL);
      if (sent < 0) {
        if (errno != EAGAIN && errno != EINTR) queue.clear();
        return;
      }
      if (text.empty()) advance(body, sent);
      text.erase(0, sent);
    }
  }

  /// Delivers what has arrived. False once the link has closed.
  bool receive(int from, Listener& listener) try {
    auto& [text, body] = unread_[from];
    std::array<std::byte, 16 * kKiB> chunk;
    const bool direct = !body.parts.empty();
    const std::span<std::byte> into = direct ? body.parts.front() : chunk;
    const ssize_t size = ::recv(links_[from].get(), into.data(), into.size(), 0);
    if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
    if (!direct) text.append(reinterpret_cast<const char*>(chunk.data()), size);
    advance(body, direct ? size : 0);
    std::string_view rest = text;
    while (true) {
      while (!body.parts.empty() && !rest.empty()) {
        const std::span<std::byte> part = body.parts.front();
        const size_t copied = rest.copy(reinterpret_cast<char*>(part.data()), part.size());
        rest.remove_prefix(copied);
        advance(body, copied);
      }
      if (body.parts.empty() && body.on_done) std::exchange(body.on_done, nullptr)();
      if (rest.size() < sizeof(uint64_t) || rest.size() - sizeof(uint64_t) < decode<uint64_t>(rest))
        break;
      std::string message;
      codec::read(rest, message);
      body = listener.on_message(from, message);
      advance(body, 0);
    }
    text.erase(0, text.size() - rest.size());
    return true;
  } catch (const std::exception&) {
    return false;
  }

  void serve(Listener& listener) {
    std::vector<pollfd> watched;
    std::vector<int> peers;
    for (int peer = 0; peer < std::ssize(links_); ++peer) {
      if (!links_[peer]) continue;
      watched.push_back({links_[peer].get(), POLLIN, 0});
      peers.push_back(peer);
    }
    watched.push_back({wake_.get(), POLLIN, 0});
    while (true) {
      {
        std::unique_lock lock(mutex_);
        if (stopping_) return;
        for (size_t i = 0; i < peers.size(); ++i) {
          flush(peers[i], lock);
          watched[i].events = unsent_[peers[i]].empty() ? POLLIN : POLLIN | POLLOUT;
        }
        flushed_.notify_all();
      }
      if (::poll(watched.data(), watched.size(), -1) < 0) continue;
      eventfd_t ignored = 0;
      if (watched.back().revents != 0) ::eventfd_read(wake_.get(), &ignored);
      for (size_t i = 0; i < peers.size(); ++i) {
        if ((watched[i].revents & ~POLLOUT) != 0 && !receive(peers[i], listener)) {
          watched[i].fd = -1;
          listener.on_closed(peers[i]);
        }
      }
    }
  }

  LocalLinks links_;
  Descriptor wake_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex_;
  std::condition_variable flushed_;
  std::vector<std::deque<Partial>> unsent_;
  std::vector<Partial> unread_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Channel> make_local_channel(LocalLinks links) {
  return std::make_unique<LocalChannel>(std::move(links));
}

}  // namespace aliquot
