#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "comm/local_links.h"

namespace aliquot {

/// Carries messages in host memory between linked ranks, in order, on threads of its own.
class Channel {
 public:
  /// Memory that follows a message, and that the channel does not copy. Both ends must cut it into
  /// the same parts.
  struct Body {
    std::vector<std::span<std::byte>> parts = {};
    /// Called on any thread once all parts have gone, or come. Never, if the link breaks first.
    std::function<void()> on_done = nullptr;
  };

  /// Called on the channel's own threads, which hold none of its locks.
  class Listener {
   public:
    virtual ~Listener() = default;
    /// Gives the memory for the message's body. If it throws, the link counts as closed.
    virtual Body on_message(int from, const std::string& message) = 0;
    virtual void on_closed(int from) = 0;
  };

  virtual ~Channel() = default;

  virtual void start(Listener& listener) = 0;
  /// Any thread. Never blocks and never throws: a broken link is reported to the listener.
  virtual void send(int to, const std::string& message, Body body) = 0;
  /// Gives messages that are on their way a moment to leave, then ends the threads.
  virtual void stop() = 0;
};

/// A channel on Unix sockets. The kernel closes them when a rank dies, however it dies.
std::unique_ptr<Channel> make_local_channel(LocalLinks links);

}  // namespace aliquot
