#pragma once

#include <set>

#include <c10/util/FunctionRef.h>

#include "graph/operands.h"
#include "graph/storage_map.h"
#include "solver/trace.h"

namespace aliquot {

/// Records a Trace: what each call reads, makes and saves, and when the program frees those values.
/// The layer that owns it chooses which calls are operators, and adds their times and peaks.
class Tracer {
 public:
  using Sizer = std::function<int64_t(const at::Tensor&)>;

  /// `trace` must outlive it. `size_of` gives what a storage counts for; by default, its size.
  explicit Tracer(Trace& trace, Sizer size_of = nullptr)
      : trace_(trace), size_of_(std::move(size_of)) {}

  /// Records `call`, which `run` runs, as the next operator. Tagged operands are not values.
  Trace::Operator& record(const Call& call, const Operands& operands, std::vector<int> parameters,
                          c10::function_ref<void()> run);
  /// Whether the caller is inside `record`'s `run`.
  bool is_running() const { return running_; }
  /// Autograd has saved `tensor` for the last operator. Gives its value.
  int save(const at::Tensor& tensor) {
    return trace_.operators.back().saves.emplace_back(value_of(tensor));
  }
  /// A raw kernel may have written `storage`, so nothing can recompute its contents.
  void expose(const c10::Storage& storage);
  /// Marks the values whose storages have been freed since the last operator began.
  void notice_frees();
  /// Points each save at its storage's last value. Call it once nothing more will be saved.
  void finish();

  /// The current value of `tensor`'s storage, if the trace has met that.
  std::optional<int> find(const at::Tensor& tensor) const;
  /// The current value of `tensor`'s storage, which is added to the trace if need be.
  int value_of(const at::Tensor& tensor);
  /// Makes reads of `storage` count as reads of the saved `value`, without changing its lifetime.
  void alias(const c10::Storage& storage, int value);

  /// The operator that made the autograd node of that sequence number. None, for an accumulator or
  /// a node that a reentrant checkpoint has made since.
  std::optional<int> maker_of(uint64_t node) const;

 private:
  struct Known {
    int value = 0;
    bool is_alias = false;
  };

  /// `notice_frees`, but values that count for no bytes only now and then.
  void notice_sizeable_frees();
  int new_value(const at::Tensor& tensor);
  /// The value that `value`'s storage holds after all writes so far.
  int latest(int value) const;
  void record_results(const Call& call, const Operands& operands, bool repeatable);

  Trace& trace_;
  Sizer size_of_;
  StorageMap<Known> live_;
  /// Those of `live_` that count for some bytes.
  std::set<WeakStorage, ByStorage> sizeable_;
  size_t next_sweep_ = 0;
  /// By value: the one that was written over it, or -1.
  std::vector<int> successors_;
  /// By operator: the sequence number of the first autograd node after it.
  std::vector<uint64_t> next_nodes_;
  bool running_ = false;
};

}  // namespace aliquot
