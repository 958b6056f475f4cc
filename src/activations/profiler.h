#pragma once

#include <list>

#include "activations/activation_layer.h"
#include "activations/saved.h"
#include "base/clock.h"
#include "graph/tracer.h"
#include "graph/undo.h"
#include "internals/tensors.h"
#include "memory/meter.h"

namespace aliquot {

/// The budget's profiler: traces a dry run, forward and backward, in less memory than any plan
/// would take.
///
/// The operators really run, so any model can be measured and scratch space is counted. But what
/// they save is thrown away, and backward is given zeros in its place: its gradients mean nothing,
/// and are dropped. If backward cannot do with zeros, it is measured again with the real values.
class Profiler final : public ActivationLayer, public std::enable_shared_from_this<Profiler> {
 public:
  struct Findings {
    Trace trace;
    /// The most that the process held beside the pass's tensors and what `engine_bytes` gave.
    int64_t other_bytes = 0;
  };

  struct Subject {
    ShardedParams& params;
    /// Runs the model's forward pass.
    std::function<at::Tensor()> loss;
    std::function<int64_t()> engine_bytes;
    /// Where saved tensors may wait. May be null.
    Tier* tier = nullptr;
    /// The buffers and the example's tensors, which raw kernels might write.
    std::vector<at::Tensor> lasting = {};
  };

  /// Leaves all tensors but the weights, and the random state, as they were. Throws if the machine
  /// has no room even for this.
  static Findings measure(const Subject& subject);

  SavedHooks saved_tensor_hooks() override;

  /// For the saved-tensor hooks: `pack` drops a tensor, and `placeholder_for` gives backward a
  /// storage.
  struct Kept;
  void pack(Kept& kept, const at::Tensor& tensor);
  c10::Storage placeholder_for(const Kept& kept);

 private:
  struct Placeholder {
    WeakStorage storage;
    StorageId of = nullptr;
    int64_t bytes = 0;
  };

  Profiler(const Subject& subject, bool real_values);

  static Findings measure_once(const Subject& subject);
  Findings take();
  void put_aside(Kept& kept, const c10::Storage& storage);
  void follow_raw_accesses() override;
  void before_set_data(const at::Tensor& tensor) override { undo_.note_object(tensor); }
  void run_primitive(Call& call, const Next& next) override;
  void run_forward(Call& call, const Next& next, const Operands& operands);
  /// Gives the peak since the last time to the operator that was running, forward or backward.
  void charge_peak();
  void move_backward(int op);
  void follow_backward();

  const Subject& subject_;
  at::Device device_;
  /// Backward gets the real values. Without a tier, `aside_` counts the memory that they wait in.
  bool real_values_;
  bool gave_zeros_ = false;
  std::shared_ptr<Ledger> aside_ = std::make_shared<Ledger>();
  Meter meter_;
  Meter::Ceiling ceiling_;
  Undo undo_;
  std::recursive_mutex mutex_;
  Findings findings_;
  Tracer tracer_;

  /// The peak before the first traced operator.
  int64_t early_peak_ = 0;

  /// The operator whose backward is running; -1 until the loss's backward pass.
  int backward_at_ = -1;
  uint64_t node_ = UINT64_MAX;
  std::list<Placeholder> placeholders_;
  int64_t placeholder_bytes_ = 0;
  /// The placeholders of a backward pass inside the forward one, which the graph that it builds may
  /// keep.
  std::vector<c10::Storage> early_placeholders_;
};

}  // namespace aliquot
