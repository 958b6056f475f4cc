// Carries tensors from one rank to another, whatever their training threads are doing.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/group.h"

namespace aliquot {

/// Tensors are dense and on the model's device. They arrive contiguous, with their types and sizes.
struct Parcel {
  std::string text = {};
  std::vector<at::Tensor> tensors = {};
};

/// Ranks are those of the whole job, and may be this one. Thread-safe. Waits throw as a Channel's
/// do, with `what`.
class Courier {
 public:
  virtual ~Courier() = default;

  /// Does not wait. The tensors must not change until the parcel has been received, and `key` is
  /// not used again for that rank before then.
  virtual void send(int to, const std::string& key, Parcel parcel) = 0;
  virtual Parcel receive(const std::string& key, std::string_view what) = 0;
  /// Nothing, if it has not come yet.
  virtual std::optional<Parcel> poll(const std::string& key) = 0;
  /// Waits until all that this rank has sent has arrived, and lets go of those tensors.
  virtual void flush(std::string_view what) = 0;

  /// Other ranks may fetch `bytes`, a flat tensor of bytes, for as long as the result lives. It may
  /// outlive the courier.
  [[nodiscard]] virtual std::shared_ptr<void> offer(const std::string& key, at::Tensor bytes) = 0;
  /// Fills `into`, of the same size, and waits for that. False if there is no such offer.
  [[nodiscard]] virtual bool fetch(int from, const std::string& key, const at::Tensor& into,
                                   std::string_view what) = 0;
};

}  // namespace aliquot
