#pragma once

#include "internals/generators.h"
#include "internals/keys.h"

namespace aliquot {

/// The default generators may be set and drawn from while it lives, and are then put back.
class BorrowedGenerators {
 public:
  explicit BorrowedGenerators(at::Device device) : device_(device), own_(states()) {}
  BorrowedGenerators(const BorrowedGenerators&) = delete;
  BorrowedGenerators& operator=(const BorrowedGenerators&) = delete;
  ~BorrowedGenerators() { set(own_); }

  std::string states() const {
    const Unintercepted plain;
    return random_states(device_);
  }
  void set(const std::string& states) const {
    const Unintercepted plain;
    set_random_states(device_, states);
  }
  /// They stay at `states`.
  void keep(std::string states) { own_ = std::move(states); }

 private:
  at::Device device_;
  std::string own_;
};

}  // namespace aliquot
