// What queued work knows of a tensor: where it lies, with no claim on that memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "late.h"

namespace late {

class Place {
 public:
  /// Raises if a tensor of the device does not lie in the device's memory.
  explicit Place(const at::Tensor& tensor);

  /// A CPU tensor over the same bytes.
  at::Tensor alias() const;
  /// One of the same shape and strides.
  at::Tensor zeros() const;
  /// Leaves out the gaps, so that two streams may use alternate columns.
  void add_to(std::vector<Bytes>& ranges) const;
  std::vector<Bytes> ranges() const;

 private:
  size_t extent() const;

  char* data_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  at::ScalarType type_;
  bool conjugate_;
  bool negative_;
};

/// Hides the simulator's own operators from autograd, autocast and whatever intercepts calls.
class Backstage {
 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
};

/// Queues a copy of a CPU tensor that nothing else will change.
void upload(const std::string& name, const at::Tensor& to, const at::Tensor& from);

}  // namespace late
