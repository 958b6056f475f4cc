// Lossless encodings of saved tensors of which backward needs only a part, as in Gist (Jain et al.,
// 2018): a sign or a mask takes a bit, a pooling index a byte, and a pooling's input nothing.
#pragma once

#include "dispatch/call.h"

namespace aliquot {

/// How to keep one saved tensor in less memory.
struct Encoding {
  /// Gives a small tensor, which may be empty.
  std::function<at::Tensor(const at::Tensor&)> encode;
  /// From that and a meta tensor like the original: a tensor from which backward computes the same.
  std::function<at::Tensor(const at::Tensor& code, const at::Tensor& like)> decode;
  /// Of the code, for each element.
  int bits = 0;
};

/// Gives the encoding of each tensor that one operator saves, or null if all of it is needed.
using Encodings = std::function<std::shared_ptr<const Encoding>(const at::Tensor&)>;

/// Call it before the operator runs. `in_dropout` says that `aten::dropout` has called it.
Encodings encodings_for(const Call& call, bool in_dropout);

}  // namespace aliquot
