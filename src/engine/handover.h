#pragma once

#include "engine/runtime.h"

namespace aliquot {

inline constexpr const char* kShardAgain = "the sharding of a model that has changed";

/// Moves a model's state from its runtime to a new one, a tensor at a time, after the model has
/// gained parameters or reshaped some. The members are collective, and are called in their order.
class Handover {
 public:
  /// Merges the edits, and finishes the gradients. `table` is the new runtime's. Throws, with
  /// nothing lost, if the ranks have already trained a new parameter from different values.
  Handover(Runtime& from, const ParameterTable& table);

  bool was_trained() const { return old_.params().traits().trained; }
  /// Where the state is now, and stays.
  Locations locations() const;
  /// Writes the master weights to the new shards, and marks their parameters as `written`.
  void write_weights(Shards& shards, std::vector<bool>& written);
  /// Once `to` has the parameters: gives it the moments, the gradients and the counts. The old
  /// runtime has no state after that.
  void finish(Runtime& to, const std::set<std::string>& without_moments);

 private:
  void require_equal_starts(const ParameterTable& table) const;
  void move_unit(const Layout::Unit& unit, Runtime& to,
                 const std::set<std::string>& without_moments);

  Runtime& from_;
  ShardedModel& old_ = from_.model();
  /// By old index: the new one, unless the parameter is gone or has another shape.
  std::map<int, int> places_;
};

}  // namespace aliquot
