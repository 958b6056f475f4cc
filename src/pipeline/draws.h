#pragma once

#include <map>

#include "internals/tensors.h"
#include "pipeline/transcript.h"

namespace aliquot {

/// Hands RNG states from stage to stage within one run, so that random numbers are those of a
/// program that is not cut.
class Draws {
 public:
  /// For a random operator that this rank skips: takes on the state that its stage recorded.
  void pass_over(at::Generator generator, const Utterance& utterance);
  /// `before` and `after` bracket a random operator of this stage, whose record is then appended to
  /// the stage log.
  void before(const at::Generator& generator, Utterance& utterance);
  void after(const at::Generator& generator, Utterance& utterance, std::vector<Utterance>& chapter);

 private:
  struct Stream {
    /// Held so that no other generator gets its address.
    at::Generator generator;
    /// The generator outlasts runs, and an earlier stage's copy has not seen this rank's draws.
    bool apart = false;
    /// The index, in this stage's log, of the last operator that drew from the generator.
    std::optional<size_t> last_own = std::nullopt;
  };

  Stream& stream_of(const at::Generator& generator);

  std::map<const void*, Stream> streams_;
};

}  // namespace aliquot
