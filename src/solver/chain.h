// The dynamic programme that picks segments, after rotor's for a chain of layers.
#pragma once

#include <optional>

#include "solver/trace.h"

namespace aliquot {

/// One activation policy for the pieces from `from` up to `to`, as one segment.
struct Link {
  int from = 0;
  int to = 0;
  ActivationPolicy activation_policy = {};
  /// Its peak, forward or backward, on top of what earlier links carry.
  int64_t peak = 0;
  int64_t carried = 0;
  double seconds = 0;
};

/// The quickest run of `links` from piece 0 to `pieces` that stays within `limit`; nothing if and
/// only if there is none. `links` are in the order of `from`.
///
/// The state is the piece that has been reached and the bytes that are carried to it. Of the ways
/// to reach a piece it keeps the lightest, and the quickest in each of `levels` bands of bytes; so
/// it is exact if `levels` exceeds `limit`.
std::optional<std::vector<Link>> quickest_chain(const std::vector<Link>& links, int pieces,
                                                int64_t limit, int levels);

}  // namespace aliquot
