#pragma once

#include <atomic>
#include <chrono>

namespace aliquot {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Adds its lifetime, in seconds, to a total.
class Stopwatch {
 public:
  explicit Stopwatch(std::atomic<double>& total) : total_(total) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { total_ += Seconds(Clock::now() - start_).count(); }

 private:
  std::atomic<double>& total_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace aliquot
