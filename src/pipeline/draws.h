#pragma once

#include <map>

#include "internals/tensors.h"
#include "pipeline/transcript.h"

namespace aliquot {

/// Hands generators' states from stage to stage within one run, so that random numbers are those of
/// a program that is not cut.
class Draws {
 public:
  void pass_over(at::Generator generator, const Utterance& utterance);
  /// Around an operator of this stage's, which is to be the next of `chapter`.
  void before(const at::Generator& generator, Utterance& utterance);
  void after(const at::Generator& generator, Utterance& utterance, std::vector<Utterance>& chapter);

 private:
  struct Stream {
    /// Keeps its address from being used again.
    at::Generator generator;
    /// It outlasts runs, and an earlier stage's copy has not seen this one's draws.
    bool apart = false;
    std::optional<size_t> last_own = std::nullopt;
  };

  Stream& stream_of(const at::Generator& generator);

  std::map<const void*, Stream> streams_;
};

}  // namespace aliquot
