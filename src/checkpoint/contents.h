#pragma once

#include "checkpoint/tensors.h"
#include "shard/shards.h"

namespace aliquot {

/// What one rank puts in a checkpoint. It refers to the live state until `copy_aside`.
class Contents {
 public:
  /// This rank's pieces of a parameter's master weights, or of a moment. `order` is the shards'.
  /// All ranks of a data group make the same calls. A tensor-parallel shard of 16-bit weights is
  /// saved in fp32 if `trained`, which all its ranks agree on, though only some may hold low bits.
  void add_shards(const std::string& key, Shards& shards, StateKind state_kind, int parameter,
                  const Shape& order, bool trained = true);
  /// Adds a tensor that this rank alone writes.
  void add_tensor(const std::string& key, const at::Tensor& tensor, const Shape& order = {});
  /// Adds a document that this rank alone writes. Its tensors keep their memory order, on which
  /// fused optimizers rely.
  void add_document(const std::string& key, const Document& document);

  /// `divided` has the tensors that several ranks write a part of; `own`, those of this rank alone.
  const std::map<std::string, TensorType>& divided() const { return divided_; }
  const std::map<std::string, TensorType>& own() const { return own_; }

  /// Copies everything to host memory, or to disk if any state is there, so training may go on.
  void copy_aside(const ShardStore& store);

  /// Valid while this lives.
  std::vector<OutgoingSlice> slices() const;

 private:
  struct Part : Slice {
    at::ScalarType type;
    /// Writes the elements to a tensor on the CPU.
    std::function<void(const at::Tensor&)> fill;
    /// The elements themselves, if they lie in the host's memory as they are to be saved.
    at::Tensor ready = {};

    int64_t bytes() const { return range.size() * static_cast<int64_t>(c10::elementSize(type)); }
    /// Gives a tensor on `out`.
    at::Tensor copy_to(void* out) const;
  };

  void add_regrouped(const std::string& key, Shards& shards, StateKind state_kind, int parameter,
                     at::ScalarType type);
  void copy_to_tier(Tier& tier, Ledger& ledger);

  std::map<std::string, TensorType> divided_;
  std::map<std::string, TensorType> own_;
  std::vector<Part> parts_;
  Buffer copy_;
  int regrouped_ = 0;
};

}  // namespace aliquot
