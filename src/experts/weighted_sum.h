#pragma once

// Tokens can travel to stacked experts only if the module's result for a token is its experts'
// results, times their weights, added up. Nothing but its code says so, and so that is tried.

#include <functional>
#include <optional>

#include "internals/tensors.h"

namespace aliquot {

/// Runs one expert on rows of tokens, with a column of weights.
using RunOneExpert = std::function<at::Tensor(const at::Tensor& tokens, const at::Tensor& weights)>;

/// Whether `run` gives equal tokens their weights' multiples of one result, of the tokens' dtype.
/// Empty if it gives only zeros, which shows nothing. It leaves the generators as they were.
std::optional<bool> scales_by_weights(const RunOneExpert& run, const at::Tensor& like_tokens,
                                      const at::Tensor& like_weights);

}  // namespace aliquot
