#pragma once

#include <unordered_map>

#include "dispatch/call.h"
#include "plan/hardware.h"

namespace aliquot {

/// What primitives cost on some hardware: from their shapes, or on this machine by timing each
/// distinct call that is small enough.
class OperatorCosts {
 public:
  /// See FakeTensorLayer for `forget_error`.
  OperatorCosts(const Hardware& hardware, std::function<void()> forget_error)
      : hardware_(hardware), forget_error_(std::move(forget_error)) {}

  /// The seconds of `call`, which has run, and the bytes that its kernel holds beside its operands
  /// and results. `arguments` is a copy of those that it had.
  std::pair<double, int64_t> of(const Call& call, Arguments arguments);

 private:
  std::optional<double> time(const c10::OperatorHandle& op, Arguments arguments) const;

  const Hardware& hardware_;
  std::function<void()> forget_error_;
  std::unordered_map<std::string, std::optional<double>> timed_;
  double seconds_spent_ = 0;
};

}  // namespace aliquot
