// Runs the example once, before any weight has moved, to see where the program may be cut.
#pragma once

#include "base/placement.h"
#include "memory/named_tensors.h"

namespace aliquot {

/// The staged operators of one forward pass. Costs are worked out from shapes and not timed, so the
/// same example always gives the same cuts.
struct OperatorGraph {
  struct Operator {
    std::vector<int> parameters = {};
    double seconds = 0;
    int64_t saved_bytes = 0;
    /// Whether `StagePlan::End::after` counts the operator.
    bool counted = true;
    /// Whether a stage may begin with the operator.
    bool may_begin = true;
  };

  struct Value {
    int64_t bytes = 0;
    int maker = 0;
    /// Empty for a value that no staged operator made, as every stage has that.
    std::vector<int> readers = {};
    /// It may be tensor-parallel-sharded.
    bool may_be_split = false;
  };

  std::vector<Operator> operators;
  std::vector<Value> values;
};

struct GraphSubject {
  std::function<at::Tensor()> loss;
  const std::vector<at::Tensor>& parameters;
  const std::vector<Split>& splits;
  const NamedTensors& buffers;
  /// Operators' arguments may need the casts that the prepared model would get.
  bool mixed = false;
  /// The kind of device that costs are worked out for.
  at::Device device = at::kCPU;
  /// As for Undo.
  bool (*is_spared)(const at::Tensor&) = nullptr;
};

/// Takes the memory of one operator's weights and of the tensors that the program holds, and leaves
/// all tensors and the random state as they were. Throws if the program cannot be split.
OperatorGraph trace_operator_graph(const GraphSubject& subject);

}  // namespace aliquot
