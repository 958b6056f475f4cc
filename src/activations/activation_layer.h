#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// The base of the layers that manage real activations. It hands on primitives, with what they call
/// hidden, and sees to it that nothing overwrites a value which a backward pass still needs.
class ActivationLayer : public Layer {
 public:
  ActivationLayer() : Layer(Place::kActivations) { intercept_saved_tensors(); }

  void run(Call& call, const Next& next) override;
  void before_unseen_write(const at::Tensor& tensor) override;

 protected:
  /// Before each call: deals with the queue of raw_access.h.
  virtual void follow_raw_accesses() = 0;
  virtual void run_primitive(Call& call, const Next& next) = 0;
  /// Whether the running primitive was called by `aten::dropout`.
  static bool in_dropout();
  /// Before `tensor.data = other`.
  virtual void before_set_data(const at::Tensor& /*tensor*/) {}
};

}  // namespace aliquot
