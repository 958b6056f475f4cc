// Runs the example once, before any weight has moved, to see where the program may be cut.
#pragma once

#include <set>

#include "base/placement.h"
#include "memory/named_tensors.h"
#include "solver/trace.h"

namespace aliquot {

/// The trace of one forward pass's staged operators. Costs are worked out from shapes and not
/// timed, so the same example always gives the same cuts.
struct OperatorGraph : Trace {
  /// By operator: whether `StagePlan::End::after` counts it.
  std::vector<bool> counted;
  /// By operator: whether a stage may begin with it.
  std::vector<bool> may_begin;
  /// The values that may be tensor-parallel-sharded.
  std::set<int> sharded;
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
