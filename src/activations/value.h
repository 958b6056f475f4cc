// The contents of storages, as far as backward will need them, and how to get them back.
//
// The program's tensors are never touched. Memory is saved by letting go of a storage, which is
// freed once the program has let go of it too. All of it is used under `values_mutex`, but may be
// destroyed anywhere.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <mutex>

#include "activations/calls.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/tier.h"

namespace aliquot {

struct Value;
struct RawAccess;
struct Saved;
class Pass;
using ValuePtr = std::shared_ptr<Value>;

/// A tensor's version counter, and what it read.
class Stamp {
 public:
  Stamp() = default;
  explicit Stamp(const at::Tensor& tensor);

  uint32_t then() const { return then_; }
  uint32_t now() const { return counter_.enabled() ? counter_.current_version() : 0; }
  bool is_current() const { return now() == then_; }
  const c10::VariableVersion& counter() const { return counter_; }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t then_ = 0;
};

/// A call that can run again.
struct Step {
  struct Input {
    /// Null if its contents do not matter.
    ValuePtr value;
    int64_t bytes = 0;
    bool written = false;
    bool requires_grad = false;
    /// Of data from before the pass, which a pointer from back then could change unseen.
    at::Tensor digest = {};
  };
  struct Result {
    std::weak_ptr<Value> value;
    c10::DimVector strides;
  };

  c10::OperatorHandle op;
  /// Its place among all steps.
  int64_t number = 0;
  /// Tensors are outlines, with an input for each; Python's numbers are themselves.
  std::vector<c10::IValue> arguments = {};
  std::vector<Input> inputs = {};
  /// One for each tensor that it returns.
  std::vector<Result> results = {};
  caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  bool mkldnn = at::globalContext().userEnabledMkldnn();
  bool cudnn = at::globalContext().userEnabledCuDNN();
  /// The one that it drew from, and a copy of that from before it did.
  std::optional<at::Generator> generator = std::nullopt;
  std::optional<at::Generator> start = std::nullopt;
};

/// A storage that autograd has saved tensors of. Like them, it follows later writes.
struct Block {
  ValuePtr value;
  std::vector<std::weak_ptr<Saved>> saves = {};
};

/// What a storage holds between two writes.
struct Value {
  explicit Value(const at::Tensor& tensor);

  /// Null if it is not in memory, or is still on its way there.
  c10::Storage in_memory() const;
  /// Keeps it in memory from now on; `account` counts it.
  void hold(c10::Storage storage, Ledger* account);
  void let_go();
  /// Whether a step needs it, and its storage has the only sure copy.
  bool must_outlast_writes() const { return read_by_a_step && !step && (!room || copy); }

  const int64_t bytes;
  const at::Device device;
  /// The storage that the program may know it by. Empty once that has been written over.
  WeakStorage known_as;
  /// Shows writes that no operator made: an optimizer's step, or a kernel of the user's.
  Stamp stamp;
  std::weak_ptr<Block> block;
  bool read_by_a_step = false;

  c10::Storage held;
  Ledger::Entry entry;

  /// Set while it would be made again rather than kept.
  std::shared_ptr<Step> step;
  int64_t segment = -1;

  /// Unset until something has asked to have it later.
  std::optional<bool> swap;
  /// Where a copy of it is, or is going.
  std::unique_ptr<Room> room;
  std::unique_ptr<Copy> copy;
  bool arriving = false;
};

/// One tensor that autograd has saved.
struct Saved {
  std::shared_ptr<Pass> pass;
  /// An outline if there is a block, and otherwise the tensor.
  at::Tensor tensor = {};
  Stamp stamp = {};
  std::shared_ptr<Block> block = nullptr;
  /// The program's tensor, if autograd would have kept that very object.
  WeakTensor object{c10::intrusive_ptr<c10::TensorImpl>()};
  /// Of the operator that saved it: among all that have run, and in the traced pass.
  int64_t position = 0;
  int place = 0;
};

std::recursive_mutex& values_mutex();

/// `tensor` is plain. Null if nothing wants its contents.
ValuePtr find_value(const at::Tensor& tensor);
/// The same, made if need be. It is forgotten when its last user lets go.
ValuePtr value_for(const at::Tensor& tensor);
/// From now on `storage` is known to hold `value`.
void know_as(const ValuePtr& value, const c10::Storage& storage);
bool any_values();

/// Before a write: steps that read `tensor` keep the old contents, and saved tensors get the new.
void part_with_value(const at::Tensor& tensor);
/// The same for the write that may have followed `access`. Gives the value that saved tensors have
/// gone on to, if there is a new one; it is held, and nothing counts it yet.
ValuePtr part_with_value(const RawAccess& access);
/// Before `tensor.data = ...`, which autograd's saved tensor would follow.
void follow_object(const at::Tensor& tensor);

}  // namespace aliquot
