#pragma once

#include <memory>
#include <string>

#include "comm/local_links.h"

namespace aliquot {

/// Carries the Sequencer's small messages, in order, between rank 0 and each other rank.
class ControlChannel {
 public:
  /// Called on the channel's own threads, which hold none of its locks.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_message(int from, const std::string& message) = 0;
    virtual void on_closed(int from) = 0;
  };

  virtual ~ControlChannel() = default;

  virtual void start(Listener& listener) = 0;
  /// Any thread. Never blocks and never throws: a broken link is reported to the listener.
  virtual void send(int to, const std::string& message) = 0;
  /// Gives messages that are on their way a moment to leave, then ends the threads.
  virtual void stop() = 0;
};

/// A control channel on Unix sockets. The kernel closes them when a rank dies, however it dies.
std::unique_ptr<ControlChannel> make_local_control_channel(LocalLinks links);

}  // namespace aliquot
