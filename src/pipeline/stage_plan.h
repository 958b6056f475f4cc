#pragma once

#include <string>
#include <tuple>
#include <vector>

namespace aliquot {

/// Where a program is cut into stages. Equal on all ranks.
struct StagePlan {
  /// A stage ends at the latest before an operator whose weights only later stages have. It ends
  /// sooner, where less has to be sent, once `after` operators have followed use number `use` of
  /// `parameter` in that stage.
  struct End {
    int parameter = -1;
    int use = 0;
    int after = 0;
    /// A later stage reads a tensor that may be tensor-parallel-sharded, so it is all-gathered.
    bool gathers = true;
  };

  /// One end for each stage but the last.
  std::vector<End> ends;
  /// By parameter: the stages that use it, in order.
  std::vector<std::vector<int>> users;
  /// Tied parameters that the first stage alone keeps, and forwards with each micro-batch. Stages
  /// that update at different times could not keep copies equal.
  std::vector<int> forwarded;
  /// By stage, given an example: the most gradient that later stages send back for a micro-batch.
  std::vector<int64_t> gradient_bytes = {};
  std::string explanation;

  auto fields() { return std::tie(ends, users, forwarded, gradient_bytes, explanation); }
  int stages() const { return static_cast<int>(ends.size()) + 1; }
};

}  // namespace aliquot
