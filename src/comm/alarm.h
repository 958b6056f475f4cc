#pragma once

#include <stop_token>

#include "base/error.h"

namespace aliquot {

/// A transfer to or from another rank failed. The cause may lie with a third.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// Tells the worker thread that the job has failed, so that it stops waiting for other ranks.
class Alarm {
 public:
  void raise() { source_.request_stop(); }
  void check() const {
    if (source_.stop_requested()) fail("the job has failed");
  }
  /// For a std::stop_callback that interrupts a wait which cannot poll.
  std::stop_token token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
};

}  // namespace aliquot
