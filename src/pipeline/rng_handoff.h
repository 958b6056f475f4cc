#pragma once

#include <map>

#include "pipeline/operator_log.h"

namespace aliquot {

/// Hands RNG states from stage to stage within one run, so that random numbers are those of a
/// program that is not cut.
class RngHandoff {
 public:
  /// For a random operator that this rank skips: takes on the state that its stage recorded.
  void skip(at::Generator generator, const OperatorRecord& record);
  /// `before` and `after` bracket a random operator of this stage, whose record is logged next.
  void before(const at::Generator& generator, OperatorRecord& record);
  void after(const at::Generator& generator, OperatorRecord& record,
             std::vector<OperatorRecord>& stage_log);

 private:
  struct GeneratorState {
    /// Held so that no other generator gets its address.
    at::Generator generator;
    /// The generator outlasts runs, and an earlier stage's copy has not seen this rank's draws.
    bool apart = false;
    /// The index, in this stage's log, of the last operator that drew from the generator.
    std::optional<size_t> last_own = std::nullopt;
  };

  GeneratorState& state_of(const at::Generator& generator);

  std::map<const void*, GeneratorState> states_;
};

}  // namespace aliquot
