#pragma once

#include "model/parameter_table.h"
#include "shard/shards.h"

namespace aliquot {

/// The deferred parameters that are a file's tensors, cast or not, as most of `from_pretrained`'s
/// are. Each rank reads its own shards of those, and none is ever whole.
class DeferredReads {
 public:
  /// Collective. Takes those that are not `provided`, and that all ranks have from the same file.
  DeferredReads(const ParameterTable& table, const std::vector<bool>& provided,
                Communicator& world);

  bool has(int parameter) const { return sources_.contains(parameter); }
  /// Those of `as_trained` are rounded as `round_as_trained` says.
  void read(Shards& shards, const std::set<int>& as_trained) const;

 private:
  const ParameterTable& table_;
  std::map<int, Source> sources_;
};

}  // namespace aliquot
