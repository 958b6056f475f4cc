#pragma once

#include <unistd.h>

#include "base/error.h"

namespace aliquot {

/// The process that made an object which has threads. A forked one has none of them, and may find
/// the object's locks held for good.
class HomeProcess {
 public:
  bool forked() const { return ::getpid() != id_; }

  void require() const {
    if (!forked()) return;
    fail(
        "a forked process, such as a DataLoader's worker, cannot reach what is offloaded; give it "
        "a copy of the model made with aliquot.full_state_dict");
  }

 private:
  pid_t id_ = ::getpid();
};

}  // namespace aliquot
