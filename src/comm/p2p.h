// Point-to-point messages and one-sided gets, served whatever the training threads are doing.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/group.h"

namespace aliquot {

/// Tensors are dense and on the model's device. They arrive contiguous, with their types and sizes.
struct P2PMessage {
  std::string text = {};
  std::vector<at::Tensor> tensors = {};
};

/// Ranks are job ranks, and may be this one. Thread-safe. A wait throws on a timeout or a failure
/// of the job, and says that it was for `what`.
class P2P {
 public:
  virtual ~P2P() = default;

  /// Does not wait. The tensors must not change until the message has been received, and `key` must
  /// not be used again for that rank before then.
  virtual void send(int to, const std::string& key, P2PMessage message) = 0;
  virtual P2PMessage receive(const std::string& key, std::string_view what) = 0;
  /// A `receive` that does not wait: gives nothing if the message has not come yet.
  virtual std::optional<P2PMessage> poll(const std::string& key) = 0;
  /// Waits until all that this rank has sent has arrived, and lets go of those tensors.
  virtual void flush(std::string_view what) = 0;

  /// Other ranks may `get` `bytes`, a flat tensor of bytes, for as long as the result lives. The
  /// result may outlive this object.
  [[nodiscard]] virtual std::shared_ptr<void> expose(const std::string& key, at::Tensor bytes) = 0;
  /// Copies what `from` exposes under `key` to `into`, of the same size, and waits for that. False
  /// if nothing is exposed under that key.
  [[nodiscard]] virtual bool get(int from, const std::string& key, const at::Tensor& into,
                                 std::string_view what) = 0;
};

}  // namespace aliquot
