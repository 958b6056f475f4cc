#pragma once

#include "params/edit_buffer.h"

namespace aliquot {

/// A non-local parameter's whole weight, inside `aliquot.gathered()`. Operators write it as they do
/// a local weight, in a write buffer with low bits, so that an edit acts on the master weight.
/// It carries the master weight from the start, as its holders take no part in a write.
class MaterializedWeight {
 public:
  /// `whole` has the user shape, and is in fp32 if there is a master weight.
  MaterializedWeight(std::weak_ptr<ShardedParams> owner, int parameter, const at::Tensor& meta,
                     const at::Tensor& whole);

  bool has_master() const { return original.low_bits.defined(); }
  /// Gives the buffer its low bits. There must be a master weight.
  void add_low_bits();
  /// What the block has made of the weight, given its user tensor; nothing if that is as it was.
  std::optional<WholeEdit> edit(const at::Tensor& user) const;

  const std::weak_ptr<ShardedParams> owner;
  const int parameter;
  WriteBuffer buffer;
  /// The master weight that it was given, on the CPU.
  Values original;
  /// For the user tensor. It points to `buffer`, and keeps that memory alive.
  const c10::Storage storage;

 private:
  at::Tensor meta_;
  uint64_t hash_ = 0;
};

}  // namespace aliquot
