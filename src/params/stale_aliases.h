#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace aliquot {

/// Memory that a model's parameters have left, and that the program may still hold: by a view or an
/// array from before `prepare`, or as the tensor that it assigned to `parameter.data`. In plain
/// PyTorch a write there changes the parameter. Here it cannot, so it is an error.
///
/// It keeps no memory alive. Thread-safe.
class StaleAliases {
 public:
  /// Gives a parameter's name; or nothing if the parameter has since been given other data, so that
  /// plain PyTorch would not see the write either.
  using Namer = std::function<std::optional<std::string>(int parameter)>;

  explicit StaleAliases(Namer namer) : namer_(std::move(namer)) {}
  StaleAliases(const StaleAliases&) = delete;
  StaleAliases& operator=(const StaleAliases&) = delete;
  ~StaleAliases();

  /// `old` is a view of the memory that the parameter has left.
  void add(int parameter, const at::Tensor& old);
  void forget(int parameter);

  /// Forgets freed aliases. Throws, once, if one was written through NumPy since the last call.
  void refuse_raw_writes();
  /// Before an operator writes `tensor`: throws if that is a stale alias of any model's parameter.
  static void refuse_write(const at::Tensor& tensor);

 private:
  Namer namer_;
};

}  // namespace aliquot
