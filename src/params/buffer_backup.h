#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "memory/named_tensors.h"

namespace aliquot {

/// A model's buffers as they were when a step's first forward pass began, so that a skipped step
/// can leave no trace in them. Thread-safe.
///
/// Only a call of the model shows when that was. A copy from any other moment is provisional: the
/// program may have set buffers since, so it replaces only elements that are not finite.
class BufferBackup {
 public:
  /// A step begins, or a checkpoint was loaded: the next `take` copies `buffers`.
  void reset(NamedTensors buffers);
  void reset() { state_ = State::kNone; }
  /// The program may have set the buffers, so the copy becomes provisional.
  void distrust();

  /// Takes a provisional copy, if there is none of any kind.
  void take();
  /// At the start of a training pass. Copies `buffers`, unless an earlier such call has.
  void take_at_start(NamedTensors buffers);
  bool is_taken() const { return state_ != State::kNone; }

  /// Writes the copies, if they were taken, to the buffers of the same names. With a `condition` on
  /// the device, only if that is true.
  void restore(const NamedTensors& buffers, const at::Tensor& condition = {});

 private:
  enum class State : uint8_t { kNone, kProvisional, kAtStart };

  void copy_buffers();

  std::mutex mutex_;
  NamedTensors buffers_;
  std::map<std::string, at::Tensor> copies_;
  std::atomic<State> state_ = State::kNone;
};

}  // namespace aliquot
