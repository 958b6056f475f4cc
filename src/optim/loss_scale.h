#pragma once

#include <algorithm>
#include <cstdint>

namespace aliquot {

/// The factor on the loss that keeps fp16 gradients from rounding to zero. It halves after an
/// overflow and doubles after a run of clean steps.
class LossScale {
 public:
  /// A scale that is not `dynamic` stays 1.
  explicit LossScale(bool dynamic = false) : dynamic_(dynamic), value_(dynamic ? kFirst : 1) {}

  bool dynamic() const { return dynamic_; }
  double value() const { return value_; }
  int64_t clean_steps() const { return clean_steps_; }

  void resume(double value, int64_t clean_steps) {
    if (!dynamic_) return;
    value_ = std::clamp(value, kSmallest, kLargest);
    clean_steps_ = std::clamp<int64_t>(clean_steps, 0, kGrowthInterval - 1);
  }

  void record(bool overflowed) {
    if (!dynamic_) return;
    clean_steps_ = overflowed ? 0 : clean_steps_ + 1;
    if (overflowed) value_ = std::max(value_ / 2, kSmallest);
    if (clean_steps_ == kGrowthInterval) {
      value_ = std::min(value_ * 2, kLargest);
      clean_steps_ = 0;
    }
  }

 private:
  // Torch's 65536 is more than an fp16 loss can carry, and costs most runs their first steps.
  static constexpr double kFirst = 4096;
  static constexpr double kSmallest = 0x1p-14;
  static constexpr double kLargest = 0x1p24;
  static constexpr int kGrowthInterval = 1000;

  bool dynamic_;
  double value_;
  int64_t clean_steps_ = 0;
};

}  // namespace aliquot
