// One forward and backward pass of a whole model, taken on blanks.
#pragma once

#include "engine/spec.h"
#include "pipeline/outline.h"
#include "plan/hardware.h"
#include "solver/trace.h"

namespace aliquot {

/// Where a model comes from, whichever language it is written in.
struct ModelSource {
  /// Gives its parameters, buffers, hints for tensor parallelism, and example.
  std::function<ModelSpec()> build;
  /// What the plan calls it, and the tokens in a row if it is known to have any.
  std::string name = {};
  std::optional<int64_t> sequence = std::nullopt;
  /// See Blanks.
  std::function<void()> forget_error = nullptr;
};

struct Sketch {
  /// What goes with each of the trace's operators.
  struct Call {
    std::vector<int> parameters = {};
    /// The forward call that it is, or is the backward of.
    int origin = 0;
    int layer = 0;
    int64_t scratch_bytes = 0;
    /// Of a product with a weight, or a lookup in one: the weight's dimension that is summed over.
    int summed_parameter = -1;
    int summed_dim = 0;
    bool random = false;
  };

  /// And with each of its values.
  struct Value {
    /// None, if it was there before the pass.
    int maker = -1;
    bool differentiable = false;
    /// The parameter whose gradient it is, or a term of that.
    int gradient_of = -1;
  };

  /// Its tensors have the right shapes, and no numbers.
  ModelSpec model;
  Blueprint blueprint;
  /// Or why there is none.
  std::optional<ProgramOutline> outline = std::nullopt;
  std::string why_whole = {};

  /// The backward pass's operators follow the forward pass's. It has no peaks.
  Trace trace = {};
  int forward_calls = 0;
  std::vector<Call> calls = {};
  std::vector<Value> values = {};
  std::vector<std::string> layers = {""};

  /// Of what the pass reads and did not make: the micro-batch, and buffers.
  int64_t lasting_bytes = 0;

  int64_t count_parameters() const;
};

/// An error in the model's own code comes out as it is. `cutting` asks for the outline.
Sketch sketch_model(const ModelSource& source, const Hardware& hardware, int moments, bool cutting);

}  // namespace aliquot
