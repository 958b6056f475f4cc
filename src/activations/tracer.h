#pragma once

#include <unordered_map>

#include "activations/calls.h"
#include "internals/tensors.h"
#include "solver/trace.h"

namespace aliquot {

/// Writes into a Trace what each primitive reads, makes and saves, and when the program lets go of
/// those values. Times and peaks are left to its user.
class Tracer {
 public:
  using Sizer = std::function<int64_t(const at::Tensor&)>;

  /// `size_of` gives what a tensor's storage counts for. `trace` must outlive it.
  Tracer(Trace& trace, Sizer size_of) : trace_(trace), size_of_(std::move(size_of)) {}

  /// Around each primitive. `parameter` is the first that it uses, or -1.
  void begin(const Call& call, const Operands& operands, int parameter);
  void end(const Call& call, const Operands& operands);
  /// For the last operator; after its `end`, if it is running.
  void save(const at::Tensor& tensor) {
    trace_.operators.back().saves.push_back(number_of(tensor));
  }
  /// Between operators: a raw kernel may have written `storage`, so nothing can make it again.
  void expose(const c10::Storage& storage);
  void notice_frees();
  /// Once nothing more will be written or saved.
  void finish();

  bool knows(const at::Tensor& tensor) const { return live_.contains(storage_id(tensor)); }
  int number_of(const at::Tensor& tensor);
  /// Reads of `storage` are from now on reads of `value`, whose life it does not change.
  void stand_in(const c10::Storage& storage, int value);

  /// The operator that made the node of that number. None, for an accumulator or
  /// a node that a reentrant checkpoint has made since.
  std::optional<int> maker_of(uint64_t node) const;

 private:
  struct Known {
    WeakStorage storage;
    int value = 0;
    bool stand_in = false;
  };

  int new_value(const at::Tensor& tensor);

  Trace& trace_;
  Sizer size_of_;
  std::unordered_map<StorageId, Known> live_;
  /// By value: the one that was written over it, or -1.
  std::vector<int> successors_;
  /// By operator: the number that the next node after it will have.
  std::vector<uint64_t> next_nodes_;
  bool repeatable_ = false;
};

}  // namespace aliquot
