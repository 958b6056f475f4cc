#pragma once

#include "solver/trace.h"

namespace aliquot {

/// A save of which backward needs only a code; see activations/encoding.h.
struct EncodableSave {
  int op = 0;
  /// Its index among the operator's saves.
  size_t save = 0;
  int64_t elements = 0;
  int64_t code_bytes = 0;
};

/// Changes `trace` as a running pass does: where all saves of a value that the program drops could
/// be encoded, they save codes instead.
inline void encode_saves(Trace& trace, const std::vector<EncodableSave>& saves) {
  // Flags take a byte an element on the way, and indices several words.
  const auto scratch = [](const EncodableSave& save, int64_t bytes) {
    return save.code_bytes == 0 ? 0 : save.code_bytes < save.elements ? save.elements : 2 * bytes;
  };
  std::vector<int> whole_saves(trace.values.size());
  for (const Trace::Operator& op : trace.operators) {
    for (const int value : op.saves) ++whole_saves[value];
  }
  for (const EncodableSave& save : saves) --whole_saves[trace.operators[save.op].saves[save.save]];
  for (const EncodableSave& save : saves) {
    Trace::Operator& op = trace.operators[save.op];
    int& value = op.saves[save.save];
    const Trace::Value original = trace.values[value];
    if (whole_saves[value] > 0 || original.freed == Trace::kNever) continue;
    value = static_cast<int>(trace.values.size());
    trace.values.push_back({.bytes = save.code_bytes, .freed = original.freed, .maker = save.op});
    trace.operators[original.freed - 1].forward_peak += scratch(save, original.bytes);
    op.backward_peak =
        std::max(op.backward_peak, op.backward_start + scratch(save, original.bytes)) +
        original.bytes;
  }
}

}  // namespace aliquot
