#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/codec.h"
#include "base/sizes.h"
#include "comm/control_channel.h"

namespace aliquot {
namespace {

class LocalControlChannel final : public ControlChannel {
 public:
  explicit LocalControlChannel(LocalLinks links)
      : links_(std::move(links)), unsent_(links_.size()), unread_(links_.size()) {
    if (!wake_) fail("could not make an event descriptor: ", system_message());
  }
  ~LocalControlChannel() override { stop(); }

  void start(Listener& listener) override {
    thread_ = std::thread([this, &listener] { serve(listener); });
  }

  void send(int to, const std::string& message) override {
    const std::lock_guard lock(mutex_);
    codec::write(unsent_[to], message);
    flush(to);
    if (!unsent_[to].empty()) ::eventfd_write(wake_.get(), 1);
  }

  void stop() override {
    if (!thread_.joinable()) return;
    {
      std::unique_lock lock(mutex_);
      flushed_.wait_for(lock, std::chrono::seconds(1),
                        [&] { return std::ranges::all_of(unsent_, &std::string::empty); });
      stopping_ = true;
    }
    ::eventfd_write(wake_.get(), 1);
    thread_.join();
    // A forked child may hold the sockets too, which closing them would not reach.
    for (const Descriptor& link : links_) ::shutdown(link.get(), SHUT_RDWR);
  }

 private:
  /// Writes what the socket takes without waiting. Needs the lock.
  void flush(size_t to) {
    std::string& text = unsent_[to];
    const ssize_t sent = ::send(links_[to].get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      text.erase(0, sent);
    } else if (errno != EAGAIN && errno != EINTR) {
      text.clear();
    }
  }

  /// Delivers the whole messages that have arrived. False once the link has closed.
  bool receive(int from, Listener& listener) {
    std::array<char, 16 * kKiB> chunk;
    const ssize_t size = ::recv(links_[from].get(), chunk.data(), chunk.size(), 0);
    if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
    std::string& text = unread_[from];
    text.append(chunk.data(), size);
    std::string_view rest = text;
    while (rest.size() >= sizeof(uint64_t) &&
           rest.size() - sizeof(uint64_t) >= decode<uint64_t>(rest)) {
      std::string message;
      codec::read(rest, message);
      listener.on_message(from, message);
    }
    text.erase(0, text.size() - rest.size());
    return true;
  }

  void serve(Listener& listener) {
    std::vector<pollfd> watched;
    for (const Descriptor& link : links_) watched.push_back({link.get(), POLLIN, 0});
    watched.push_back({wake_.get(), POLLIN, 0});
    while (true) {
      {
        const std::lock_guard lock(mutex_);
        if (stopping_) return;
        for (size_t peer = 0; peer < links_.size(); ++peer) {
          if (!unsent_[peer].empty()) flush(peer);
          watched[peer].events = unsent_[peer].empty() ? POLLIN : POLLIN | POLLOUT;
        }
        flushed_.notify_all();
      }
      if (::poll(watched.data(), watched.size(), -1) < 0) continue;
      eventfd_t ignored = 0;
      if (watched.back().revents != 0) ::eventfd_read(wake_.get(), &ignored);
      for (int peer = 0; peer < std::ssize(links_); ++peer) {
        if ((watched[peer].revents & ~POLLOUT) != 0 && !receive(peer, listener)) {
          watched[peer].fd = -1;
          listener.on_closed(peer);
        }
      }
    }
  }

  LocalLinks links_;
  Descriptor wake_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex_;
  std::condition_variable flushed_;
  std::vector<std::string> unsent_;
  std::vector<std::string> unread_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<ControlChannel> make_local_control_channel(LocalLinks links) {
  return std::make_unique<LocalControlChannel>(std::move(links));
}

}  // namespace aliquot
