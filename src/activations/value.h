// The contents of storages, as far as backward will need them, and how to get them back.
//
// The program's tensors are never touched. Memory is saved by dropping our reference to a storage,
// which is freed once the program has dropped its own. Everything here is used under
// `values_mutex`, but may be destroyed anywhere.
#pragma once

#include <mutex>

#include "graph/operands.h"
#include "graph/recorded_call.h"
#include "internals/tensors.h"
#include "memory/tier.h"

namespace aliquot {

struct Encoding;
struct Value;
struct RawAccess;
struct Saved;
class Pass;
using ValuePtr = std::shared_ptr<Value>;

/// A tensor's version counter, and the version that it showed when the stamp was made.
struct Stamp {
  uint32_t now() const { return counter.enabled() ? counter.current_version() : 0; }
  bool is_current() const { return now() == then; }

  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  uint32_t then = now();
};

/// A recorded call of the forward pass, which recomputes its results from its inputs.
struct Step {
  struct Input {
    /// Null if the call does not read the input's contents.
    ValuePtr value;
    bool written = false;
    bool requires_grad = false;
    /// A hash of an input that is older than the pass, as an old pointer could change it unseen.
    at::Tensor digest = {};
  };
  struct Result {
    std::weak_ptr<Value> value;
    c10::DimVector strides;
  };

  RecordedCall call;
  /// Its place in the order of all steps.
  int64_t number = 0;
  /// One for each of the call's inputs.
  std::vector<Input> inputs = {};
  /// One for each tensor that the call returns.
  std::vector<Result> results = {};
};

/// The tensors that autograd has saved of one storage. As in torch, they see later writes to it.
struct Block {
  ValuePtr value;
  std::vector<std::weak_ptr<Saved>> saves = {};
};

/// What a storage holds between two writes.
struct Value {
  explicit Value(const at::Tensor& tensor);

  /// Null if it is not in memory, or is still on its way there.
  c10::Storage in_memory() const;
  /// Keeps the value in memory from now on. `account`, which may be null, counts its bytes.
  void hold(c10::Storage storage, Ledger* account);
  /// Undoes `hold`, and forgets any copy in flight.
  void let_go();
  /// Whether a step needs it, and its storage has the only sure copy.
  bool must_outlast_writes() const { return read_by_a_step && !step && (!allocation || copy); }

  const int64_t bytes;
  const at::Device device;
  /// The storage that the program may know it by. Empty once that has been written over.
  WeakStorage known_as{c10::intrusive_ptr<c10::StorageImpl>()};
  /// Shows writes that no operator made: an optimizer's step, or a kernel of the user's.
  Stamp stamp;
  std::weak_ptr<Block> block;
  bool read_by_a_step = false;

  c10::Storage held;
  Ledger::Entry entry;

  /// Set while the value would be recomputed rather than kept.
  std::shared_ptr<Step> step;
  int64_t segment = -1;

  /// Whether to offload the value. Unset until a saved tensor or a step has claimed it.
  std::optional<bool> swap;
  /// The value's allocation in the offload tier, and the copy in flight to or from there.
  std::unique_ptr<Allocation> allocation;
  std::unique_ptr<Copy> copy;
  bool arriving = false;
};

/// One tensor that autograd has saved.
struct Saved {
  std::shared_ptr<Pass> pass;
  /// A meta tensor if there is a block, and otherwise the saved tensor itself.
  at::Tensor tensor = {};
  Stamp stamp = {};
  std::shared_ptr<Block> block = nullptr;
  /// The program's tensor, if autograd would have kept that very object.
  WeakTensor object{c10::intrusive_ptr<c10::TensorImpl>()};
  /// The index of the operator that saved it: among all that have run, and in the profile.
  int64_t position = 0;
  int place = 0;
  /// Null if backward needs all of it. Once it has been encoded, `tensor` and `block` are of the
  /// code, and `original` is a meta tensor.
  std::shared_ptr<const Encoding> encoding = nullptr;
  at::Tensor original = {};
};

std::recursive_mutex& values_mutex();

/// The current value of a plain tensor's storage. Null if nothing needs its contents.
ValuePtr find_value(const at::Tensor& tensor);
/// The current value of a plain tensor's storage, made if need be. It lasts while it is referenced.
ValuePtr value_for(const at::Tensor& tensor);
/// From now on `storage` is known to hold `value`.
void know_as(const ValuePtr& value, const c10::Storage& storage);
/// False until this process has made a value. Needs no lock.
bool any_values();

/// Before a write: steps that read `tensor` keep the old contents, and saved tensors get the new.
void part_with_value(const at::Tensor& tensor);
/// After a raw access, which may have been a write: steps keep the old contents. Gives the saved
/// tensors' new value, if there is one; it is held, and no ledger counts it yet.
ValuePtr part_with_value(const RawAccess& access);
/// Before `tensor.data = ...`, which autograd's saved tensor would follow.
void follow_object(const at::Tensor& tensor);

}  // namespace aliquot
