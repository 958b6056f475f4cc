#pragma once

#include "checkpoint/tensors.h"
#include "shard/store.h"

namespace aliquot {

/// What one rank puts in a checkpoint. It refers to the live state until `copy_aside`.
class Contents {
 public:
  /// This rank's pieces of a parameter's master weights, or of a moment. `order` is the shards'.
  void add_shards(const std::string& key, const Store& store, Plane plane, int parameter,
                  const Shape& order);
  /// These are written by this rank alone.
  void add_tensor(const std::string& key, const at::Tensor& tensor, const Shape& order = {});
  /// Its tensors keep their memory order, on which fused optimizers rely.
  void add_document(const std::string& key, const Document& document);

  /// Of the tensors that all ranks have a part of, and of those that this one writes alone.
  const std::map<std::string, TensorType>& divided() const { return divided_; }
  const std::map<std::string, TensorType>& own() const { return own_; }

  /// Copies everything to host memory, so that training may go on.
  void copy_aside(const Store& store);

  /// Valid while this lives.
  std::vector<OutgoingSlice> slices() const;

 private:
  struct Part : Slice {
    Values values;

    at::ScalarType type() const {
      return values.rest.defined() ? at::kFloat : values.narrow.scalar_type();
    }
    int64_t bytes() const { return range.size() * static_cast<int64_t>(c10::elementSize(type())); }
    /// Gives a tensor on `out`.
    at::Tensor copy_to(void* out) const;
  };

  void add_parts(const std::string& key, int64_t begin, const Values& values);

  std::map<std::string, TensorType> divided_;
  std::map<std::string, TensorType> own_;
  std::vector<Part> parts_;
  Buffer copy_;
};

}  // namespace aliquot
