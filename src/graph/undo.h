#pragma once

#include <set>
#include <unordered_map>

#include "graph/operands.h"
#include "graph/storage_map.h"
#include "internals/raw_access.h"

namespace aliquot {

/// Makes a dry run leave no mark. Its destructor restores the generators, and the older tensors
/// that the run's calls have changed. Weights are left to their write buffers.
class Undo {
 public:
  /// Says whether calls leave a tensor as it is anyway, so that it needs no copy. May be null.
  using IsSpared = bool (*)(const at::Tensor&);

  explicit Undo(IsSpared is_spared = nullptr) : is_spared_(is_spared) {}
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo();

  /// Call `before` and `after` around each call of the dry run.
  void before(const Call& call, const Operands& operands);
  void after(const Call& call, const Operands& operands);
  /// Call it before `tensor` is given other data, another shape or a gradient.
  void note_object(const at::Tensor& tensor);
  /// Also undoes raw writes to `tensor`, provided that `note_access` is given every later access.
  void guard(const at::Tensor& tensor);
  void note_access(const RawAccess& access);

 private:
  struct Object {
    at::Tensor tensor;
    at::Tensor data;
    at::Tensor gradient;
  };

  void copy_contents(const c10::Storage& storage);

  IsSpared is_spared_;
  std::unordered_map<TensorId, Object> objects_;
  /// What each storage held before the dry run; undefined if the dry run made it.
  StorageMap<at::Tensor> contents_;
  std::set<WeakStorage, ByStorage> guarded_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace aliquot
