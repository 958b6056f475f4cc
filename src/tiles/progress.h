#pragma once

#include <mutex>
#include <string>

#include "base/clock.h"

namespace aliquot::tiles {

/// Like " at module 'encoder.0'" for the name of one of its weights; empty for the root's.
std::string module_of(const std::string& parameter);

/// Knows which module a pass has got to, and says so now and then while a long pass runs.
/// Thread-safe.
class Progress {
 public:
  /// Prints nothing unless `speaks`.
  explicit Progress(bool speaks) : speaks_(speaks) {}

  /// `pass` is like "this step".
  void begin(std::string pass);
  /// An operator uses `parameter`, the name of a weight.
  void note_weight(const std::string& parameter);
  /// After each tile, and each operator of a dry run.
  void tick();

  /// `module_of` the last weight that was used.
  std::string place() const;

 private:
  bool speaks_;
  mutable std::mutex mutex_;
  std::string pass_;
  std::string parameter_;
  Clock::time_point begun_ = Clock::now();
  Clock::time_point spoke_ = begun_;
  int64_t ticks_ = 0;
  /// By the pass before, if it was of the same kind.
  int64_t expected_ticks_ = 0;
};

}  // namespace aliquot::tiles
