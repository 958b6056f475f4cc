#pragma once

#include <unordered_map>

#include "dispatch/layer.h"
#include "plan/hardware.h"

namespace aliquot {

/// What primitives cost on some hardware: from their shapes, or on this machine by timing each
/// distinct call that is small enough.
class OperatorCosts {
 public:
  struct Cost {
    double seconds = 0;
    /// What it holds while it runs, beside its operands and results.
    int64_t scratch_bytes = 0;
  };

  /// See Blanks for `forget_error`.
  OperatorCosts(const Hardware& hardware, std::function<void()> forget_error)
      : hardware_(hardware), forget_error_(std::move(forget_error)) {}

  Cost of(const c10::OperatorHandle& op, Arguments arguments, Arguments results);

 private:
  std::optional<double> time(const c10::OperatorHandle& op, Arguments arguments) const;

  const Hardware& hardware_;
  std::function<void()> forget_error_;
  std::unordered_map<std::string, std::optional<double>> timed_;
  double seconds_spent_ = 0;
};

}  // namespace aliquot
