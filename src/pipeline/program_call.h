// [Note: pipeline stages of an unedited program]
// The model is not cut into modules. For each micro-batch, every stage makes a *run* of the user's
// program from its start, under a StageRun layer. An operator is *staged* if it depends on a
// weight, a buffer or a random number, and belongs to one stage. The others, such as those that
// make masks from the batch, run on every stage that gets to them. A run
// - *skips* the earlier stages' operators, whose results it takes from their operator log, as
//   placeholders;
// - runs its own, and fetches the data of a placeholder, by a one-sided get, only if one reads it;
// - unwinds the program where the next stage begins, and *exposes* the tensors that are still
//   alive.
#pragma once

#include "base/error.h"
#include "dispatch/pass_context.h"
#include "dispatch/region.h"
#include "graph/operands.h"

namespace aliquot {

inline constexpr const char* kCannotSplit = "this model cannot be split into pipeline stages: ";

inline constexpr const char* kBackwardInside =
    "it runs a backward pass inside loss_fn, which would have to cross the cuts";
inline constexpr const char* kSpecialResult = " gives a sparse, nested or other special tensor";

template <class... Parts>
[[noreturn]] void refuse_to_split(const Parts&... why) {
  fail(kCannotSplit, why...);
}

/// What decides whether an operator call is staged.
struct ProgramCall {
  struct Operand {
    at::Tensor tensor;
    bool written = false;
  };

  /// Throws for a call that no stage could make alone.
  explicit ProgramCall(const Call& call);

  const std::string& name;
  /// A view, a new tensor of another's shape, or a query of metadata. Such a call is never staged.
  bool dataless = false;
  /// It may give a view or a copy, by dtypes and strides that the example need not share.
  bool converts = false;
  std::optional<at::Generator> generator;
  /// The operands whose data the call needs. Empty if it is `dataless`.
  std::vector<Operand> operands;
};

/// Whether a staged result is so small that its data goes into the operator log, as programs read
/// counts and indices with `tolist()`.
bool travels_inline(const at::Tensor& tensor);

}  // namespace aliquot
