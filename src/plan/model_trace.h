// One forward and backward pass of a whole model, traced on fake tensors.
#pragma once

#include "dispatch/operators.h"
#include "engine/blueprint.h"
#include "pipeline/operator_graph.h"
#include "plan/hardware.h"
#include "solver/trace.h"

namespace aliquot {

/// What a source builds.
struct PlannedModel {
  /// Its parameters, buffers, hints for tensor parallelism, and example.
  ModelSpec spec;
  /// The weights of quantised layers, and the elements of the codes and scales that stand for them.
  int64_t quantised_weights = 0;
  int64_t quantised_elements = 0;
  /// The example also runs a reference's forward pass, without gradients.
  bool runs_reference = false;
  /// That reference, which is prepared by itself with no optimizer. Unset if it is the model with
  /// its adapters off.
  std::optional<ModelSpec> reference = std::nullopt;
};

/// Where a model comes from, whichever language it is written in.
struct ModelSource {
  /// Is given the name of the plan's precision.
  std::function<PlannedModel(const std::string&)> build;
  /// What the plan calls the model, and the tokens in a row if it is known to have any.
  std::string name = {};
  std::optional<int64_t> sequence = std::nullopt;
  /// Called after each error that is caught, for a language that keeps them.
  std::function<void()> forget_error = nullptr;
};

struct ModelTrace {
  /// What goes with each of the trace's operators.
  struct Call {
    /// The forward call that it is, or is the backward of.
    int origin = 0;
    int64_t scratch_bytes = 0;
    /// Of a matmul with a weight, or a lookup in one: the weight's dimension that is summed over.
    int summed_parameter = -1;
    int summed_dim = 0;
    TilingRule tiling = TilingRule::kMetadata;
    double flops = 0;
    /// Of its arguments and results.
    int64_t operand_bytes = 0;
    /// Whether `context` splits its input, if that is whole; and the bytes of halos, or of keys and
    /// values, that a rank would get from the others if there were very many.
    bool splits_input = false;
    int64_t needed_of_others = 0;
    /// What a rank sends for it; see `local_trace`. The second counts again in backward.
    int64_t sent_in_context = 0;
    int64_t sent_to_experts = 0;
  };

  /// A reference model with weights of its own.
  struct Reference {
    Blueprint blueprint;
    /// The parameters of each of its calls that has any, in order.
    std::vector<std::vector<int>> uses = {};
  };

  /// Its tensors have the right shapes, and no data.
  PlannedModel built;
  Blueprint blueprint;
  /// Its calls are among the trace's forward ones, where they have no `parameters`.
  std::optional<Reference> reference = std::nullopt;
  /// Where pipeline cuts may lie. If there is no graph, `why_whole` has the reason.
  std::optional<OperatorGraph> graph = std::nullopt;
  std::string why_whole = {};

  /// The backward pass's operators follow the forward pass's. It has no peaks.
  Trace trace = {};
  int forward_calls = 0;
  std::vector<Call> calls = {};
  /// By value: the parameter whose gradient it is, or is a term of; or -1.
  std::vector<int> gradient_of = {};
  /// By forward call: the layer of the last weight that has been used by then.
  std::vector<std::string> layers = {};

  /// The size of what the pass reads and did not make: the micro-batch, and buffers.
  int64_t lasting_bytes = 0;
  /// A quantised layer counts for the weights that it had.
  int64_t parameter_count = 0;
  int64_t trained_count = 0;
};

/// An error in the model's own code comes out as it is.
ModelTrace trace_model(const ModelSource& source, const Hardware& hardware,
                       const PlanOptions& options);

}  // namespace aliquot
