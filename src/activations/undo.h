#pragma once

#include <unordered_map>

#include "activations/value.h"
#include "internals/tensors.h"

namespace aliquot {

/// When it ends, puts back what the calls that it was shown have changed of the tensors that were
/// there before it, and of the generators. Weights are left to their drafts.
class Undo {
 public:
  /// Says whether calls leave a tensor as it is anyway, so that it needs no copy. May be null.
  using IsSpared = bool (*)(const at::Tensor&);

  explicit Undo(IsSpared is_spared = nullptr) : is_spared_(is_spared) {}
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo();

  /// Around each primitive.
  void before(const Call& call, const Operands& operands);
  void after(const Call& call, const Operands& operands);
  /// Before it is given other data, another shape or a gradient.
  void note_object(const at::Tensor& tensor);
  /// Writes through pointers to it are undone too, given all that follow for `note_access`.
  void guard(const at::Tensor& tensor);
  void note_access(const RawAccess& access);

 private:
  struct Seen {
    WeakStorage storage;
    /// Undefined if it is new.
    at::Tensor contents = {};
  };

  struct Object {
    at::Tensor tensor;
    at::Tensor data;
    at::Tensor gradient;
  };

  IsSpared is_spared_;
  std::unordered_map<TensorId, Object> objects_;
  std::unordered_map<StorageId, Seen> seen_;
  std::unordered_map<StorageId, WeakStorage> guarded_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace aliquot
