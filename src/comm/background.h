#pragma once

#include <c10/core/StreamGuard.h>

#include "comm/communicator.h"

namespace aliquot {

/// Runs one piece of communication at a time beside the program: on a thread for a CPU, and on a
/// stream for an accelerator. For the thread that is running the model.
class Background {
 public:
  /// `job` must outlive this object.
  Background(const Communicator& job, at::Device device);
  ~Background() { join(); }

  /// Gets behind the last piece. The accelerator's stream is current for as long as the result
  /// lives.
  [[nodiscard]] c10::OptionalStreamGuard enter(std::string_view what) const;
  /// Inside `enter`. If `body` throws, the job ends. The result waits for it, and orders the
  /// current stream after it; any thread may call that, also once this object is gone.
  std::function<void()> start(std::function<void()> body, std::string what);

 private:
  void join();

  const Communicator& job_;
  const HomeProcess home_;
  std::optional<c10::Stream> stream_;
  Sequencer::WorkHandle latest_;
  std::thread thread_;
};

}  // namespace aliquot
