#pragma once

#include "dispatch/call.h"
#include "memory/async_read.h"

namespace aliquot {

/// A 64-bit hash of every bit of a strided tensor's elements, in their order, as one int64 on the
/// tensor's device: making it waits for no accelerator. Each kind of device has its own function.
at::Tensor digest_of(const at::Tensor& tensor);

/// One hash of the elements and shapes of `tensors`. It waits for their devices.
uint64_t digest_of_all(const std::vector<at::Tensor>& tensors);

/// The call's name and scalar arguments as bytes, for ranks to compare by hash.
std::string name_and_scalars(const Call& call);

/// Adds up hashes modulo 2^64, and waits for their devices only when the sum is taken.
class DigestSum {
 public:
  /// One hash counts differently at each `place`.
  void add(uint64_t hash, uint64_t place);
  void add(const at::Tensor& digest, uint64_t place);
  /// Hashes the elements and shapes of `tensors`.
  void add_all(const std::vector<at::Tensor>& tensors);
  /// Starts to copy the digests so far to the host; see AsyncRead.
  void start_reading();
  /// Gives the sum, and begins a new one.
  uint64_t take();

 private:
  uint64_t total_ = 0;
  /// Digests on a device, and their places; first those that are yet to be read.
  std::vector<at::Tensor> waiting_;
  std::vector<uint64_t> places_;
  std::vector<std::pair<AsyncRead, std::vector<uint64_t>>> reading_;
};

}  // namespace aliquot
