#include "params/raw_writes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "params/edits.h"

namespace aliquot {

void draft_raw_writes(Shards& shards, Weights& weights, const std::set<int>& parameters) {
  for (const int parameter : parameters) {
    // A bf16 master is the weight plus a remainder, so it follows by itself.
    if (shards.layout().parameters()[parameter].format != Format::kF16) continue;
    const Values values = shards.read_weights(parameter);
    if (!values.rest.defined() || weights.find_draft(parameter) != nullptr) continue;
    const at::Tensor written = values.rest.to(at::kHalf) != values.narrow;
    if (!written.any().item<bool>()) continue;
    Weights::Draft& draft = weights.draft(parameter, Weights::Edit::kAny);
    weights.widen_draft(parameter);
    draft.rest.tensor.copy_(at::where(written, values.narrow.to(at::kFloat), values.rest));
    draft.rest_source = Weights::Source::kExact;
  }
}

void require_equal_copies(Shards& shards, Weights& weights, const Assembly& assembly,
                          const std::set<int>& parameters, const std::string& call) {
  std::vector<uint64_t> own;
  own.reserve(parameters.size());
  for (const int parameter : parameters) {
    const Layout::Parameter& entry = shards.layout().parameters()[parameter];
    const bool whole = !weights.is_hollow(parameter);
    own.push_back(whole ? hash_of(shards.read(Plane::kWeights, entry.unit, entry.range)) : 0);
  }
  const auto all = shards.meet(assembly, call, own);
  size_t index = 0;
  for (const int parameter : parameters) {
    std::optional<size_t> first;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank][index] == 0) continue;
      if (!first) first = rank;
      if (all[rank][index] == all[*first][index]) continue;
      fail("a write through a NumPy array has left rank ", assembly.ranks()[*first], " and rank ",
           assembly.ranks()[rank], " with different values of parameter '",
           shards.layout().parameters()[parameter].name,
           "'; make it on all ranks, or make the array and write to it inside a "
           "`with aliquot.gathered(model):` that all ranks enter");
    }
    ++index;
  }
}

}  // namespace aliquot
