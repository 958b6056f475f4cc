// An operator as the program calls it, and whether it belongs to one stage or to all.
//
// Every rank runs the user's whole program. An operator is *staged* if it depends on a weight, a
// buffer or a random number: one stage runs it, and the later ones pass over it. The others, such
// as those that make masks from the batch, run wherever the program gets to them.
#pragma once

#include "base/error.h"
#include "dispatch/pass_context.h"
#include "dispatch/region.h"
#include "graph/operands.h"

namespace aliquot {

inline constexpr const char* kCannotSplit = "this model cannot be split into pipeline stages: ";

template <class... Parts>
[[noreturn]] void refuse_to_split(const Parts&... why) {
  fail(kCannotSplit, why...);
}

struct ProgramCall {
  struct Operand {
    at::Tensor tensor;
    bool written = false;
  };

  /// Throws for a call that no stage could make alone.
  explicit ProgramCall(const Call& call);

  const std::string& name;
  /// A view, a new tensor of another's shape, or a question about that. It is never staged.
  bool dataless = false;
  /// It may give a view or a copy, depending on types and strides that the example need not share.
  bool converts = false;
  std::optional<at::Generator> generator;
  /// Those whose numbers it needs. None if it is `dataless`.
  std::vector<Operand> operands;
};

/// Whether a staged result is so small that its numbers go to all later stages, as programs read
/// counts and indices with `tolist()`.
bool travels_inline(const at::Tensor& tensor);

}  // namespace aliquot
