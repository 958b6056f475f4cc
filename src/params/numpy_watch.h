#pragma once

#include <set>

#include "params/residency.h"
#include "params/stale_aliases.h"

namespace aliquot {

/// Sees that no write through a NumPy array is silently lost. Unlike a view, an array does not
/// follow its weight's storage to other memory, so the memory that a weight leaves is checksummed
/// for as long as an array may point to it.
class NumpyWatch {
 public:
  NumpyWatch(const WeightTensors& tensors, const Residency& residency, StaleAliases::Namer namer)
      : tensors_(tensors),
        residency_(residency),
        namer_(std::move(namer)),
        left_(tensors.count()) {}

  /// Whether an array may still point to memory that the weight has, or had.
  bool has_array(int parameter) const;
  /// The weight has just moved out of `memory`, which replaces what was watched before.
  void watch(int parameter, Buffer memory);
  /// Stops watching the memory that the weight left, and gives it; undefined if there is none. The
  /// next write buffer reuses it, so that arrays cost one copy at most.
  Buffer take(int parameter) { return std::exchange(left_[parameter].memory, {}); }
  /// Copies new weights to the memory that was left, or a write that the old values have had
  /// already, such as a mask, would go unnoticed.
  void update(int parameter);
  /// Takes the watched memory as it is now for unchanged, and gives whether it had changed.
  bool accept_changes(int parameter);
  /// Throws, once, if the program has written to the memory that the weight left.
  void refuse_lost_write(int parameter);

  /// Notes whether an array points into the shards, and forgets memory that has no array.
  void scan(int parameter);
  /// The parameters whose shards `scan` has found arrays on since the last call. A write through
  /// such an array lands, with no operator, in this rank's own copy of a replicated weight.
  std::set<int> take_exposed() { return std::exchange(exposed_, {}); }
  /// Collective. Throws on all ranks if their copies of one of `parameters` differ; they then count
  /// as exposed, so that the next sync point compares them again.
  void require_equal_copies(const Communicator& group, const std::set<int>& parameters,
                            const std::string& call);

 private:
  struct Left {
    Buffer memory;
    uint64_t checksum = 0;
  };

  const WeightTensors& tensors_;
  const Residency& residency_;
  StaleAliases::Namer namer_;
  std::vector<Left> left_;
  std::set<int> exposed_;
};

}  // namespace aliquot
