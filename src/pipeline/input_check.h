// Every stage runs the user's program, and so makes for itself the tensors that depend on no
// weight: labels, masks, an augmented batch. Later stages skip the operators that read those, so
// only a comparison shows that they had other values than the stage that ran them.
#pragma once

#include <map>

#include "activations/digest.h"
#include "comm/mesh.h"

namespace aliquot {

/// Digests of the unstaged inputs that this rank's stages have seen in one call.
class InputCheck {
 public:
  /// The run of `stage` has given a tensor with `digest` to an operator of stage `reader`. `place`
  /// tells that operand from all others of all micro-batches.
  void add(int stage, int reader, const at::Tensor& digest, bool floating, uint64_t place);

  /// Collective. Throws on all ranks if the stages of some pipeline disagree.
  void compare(const Mesh& mesh, const std::string& call);

 private:
  struct Sums {
    DigestSum integers;
    DigestSum floats;
  };
  std::map<std::pair<int, int>, Sums> sums_;
};

}  // namespace aliquot
