// The recorded graph of a pass, and ways to run it in less memory.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

namespace aliquot {

/// The operators of one pass in order, and the values that they read, make and save. graph/tracer.h
/// records it; budgets, pipeline cuts and plans are all worked out from it.
struct Trace {
  static constexpr int kNever = INT_MAX;

  /// What a tensor's storage holds between two writes.
  struct Value {
    int64_t bytes = 0;
    /// The first operator before which the program has dropped its last reference.
    int freed = kNever;
    /// Replaying its operator would recompute it, and is worth what that saves.
    bool droppable = false;
    /// The value that it was written over, if its operator read that.
    int previous = -1;
    /// The operator that made it, or -1 if no traced one did.
    int maker = -1;
    bool requires_grad = false;
  };

  /// One operator call. Its byte counts are of all tensors but those that were saved for backward.
  struct Operator {
    std::string name;
    /// The model's parameters that it uses, which are not values.
    std::vector<int> parameters = {};
    /// Values, by number.
    std::vector<int> reads = {};
    std::vector<int> makes = {};
    std::vector<int> saves = {};
    double seconds = 0;
    /// What its new results take, before they are rounded up to pages.
    int64_t result_bytes = 0;
    /// The most that it adds while it runs: results and scratch space.
    int64_t working_bytes = 0;
    int64_t forward_peak = 0;
    int64_t backward_start = 0;
    int64_t backward_peak = 0;
    bool random = false;
    /// For messages: its module and its largest tensor's shape, if they are known.
    std::string place = {};

    int first_parameter() const { return parameters.empty() ? -1 : parameters.front(); }
  };

  std::vector<Value> values;
  std::vector<Operator> operators;
  /// The time of the whole pass, forward and backward.
  double seconds = 0;
};

/// For a cut before each of the first `end` operators: the bytes of the `counted` values that are
/// made before the cut, and read between it and `end`.
inline std::vector<int64_t> bytes_across_cuts(const Trace& trace, int end,
                                              const std::vector<bool>& counted) {
  std::vector<int> last_read(trace.values.size(), -1);
  for (int op = 0; op < end; ++op) {
    for (const int value : trace.operators[op].reads) last_read[value] = op;
  }
  std::vector<int64_t> bytes(end + 1);
  for (int op = 0; op < end; ++op) {
    for (const int value : trace.operators[op].makes) {
      if (!counted[value] || last_read[value] <= op) continue;
      bytes[op + 1] += trace.values[value].bytes;
      bytes[last_read[value] + 1] -= trace.values[value].bytes;
    }
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// An activation policy: what becomes of the tensors that a run of operators saves for backward.
struct ActivationPolicy {
  /// Tensors that the run itself makes are dropped, and made again from what it read.
  bool recompute = false;
  /// Tensors that are not dropped wait in another tier.
  bool swap = false;

  bool operator==(const ActivationPolicy&) const = default;
};

/// The operators from `begin` to the next segment's.
struct PassSegment {
  int begin = 0;
  ActivationPolicy activation_policy = {};
};

/// A value that has come back from its tier stays if one of this many operators, from the one whose
/// backward is running down, has saved it.
inline constexpr int kNearOperators = 4;

/// With no plan to go by: the bytes that may be on their way to or from the tier. An accelerator
/// has headroom for two of the `largest` swapped values, so that it computes while one is copied.
inline int64_t unplanned_headroom(int64_t largest, bool accelerator) {
  constexpr int64_t kLeast = int64_t{32} << 20;
  return accelerator ? std::max(kLeast, 2 * largest) : kLeast;
}

inline constexpr size_t kLongestSegment = 1024;

/// With no plan, a segment that has made `values` ends once it has dropped more than is `held` for
/// all the earlier ones, and a few times what cutting here would add to that. A chain of n layers
/// then takes about sqrt(n) of them.
inline bool ends_segment(size_t values, int64_t dropped, int64_t held, int64_t crossing) {
  constexpr int64_t kCutPrice = 3;
  return values >= kLongestSegment || dropped > held + kCutPrice * crossing;
}

}  // namespace aliquot
