#pragma once

#include "params/weight_tensors.h"

namespace aliquot {

class ShardedParams;

/// The dtype of a parameter's `.grad`. An fp16 gradient would underflow without its loss scale.
inline at::ScalarType placeholder_type(const at::Tensor& parameter) {
  return parameter.scalar_type() == at::kHalf ? at::kFloat : parameter.scalar_type();
}

/// The tensors without data that `parameter.grad` holds while the engine has the gradient. Through
/// them `zero_grad()` is noticed in any of its forms, and operators reach the gradient's shards.
/// The caller locks.
class PlaceholderGradients {
 public:
  /// `kept` says that the model has an optimizer, and so keeps its gradients.
  PlaceholderGradients(const WeightTensors& tensors, bool kept)
      : tensors_(tensors), kept_(kept), slots_(tensors.count()) {}
  PlaceholderGradients(const PlaceholderGradients&) = delete;
  PlaceholderGradients& operator=(const PlaceholderGradients&) = delete;
  ~PlaceholderGradients();

  /// Sets `parameter.grad` to the placeholder, and issues one if there is none.
  void put(int parameter, const std::weak_ptr<ShardedParams>& owner);
  /// Sets `parameter.grad` to None if it is the placeholder, which stays issued.
  void take_away(int parameter);
  /// Ends a gradient, so that a placeholder which the program put aside cannot pass for the next.
  void revoke(int parameter) { slots_[parameter].issued = false; }
  bool is_issued(int parameter) const { return slots_[parameter].issued; }
  bool is_placeholder(int parameter, const at::Tensor& gradient) const;
  /// What to tell code that cannot be given a placeholder's values.
  std::string refusal(int parameter) const;

 private:
  struct Slot {
    /// Never given out itself, so its storage's use count says whether the program holds a copy.
    at::Tensor original;
    bool issued = false;
  };

  const WeightTensors& tensors_;
  const bool kept_;
  std::vector<Slot> slots_;
};

}  // namespace aliquot
