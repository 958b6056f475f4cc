#include "params/raw_writes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "params/edits.h"

namespace aliquot {

void draft_raw_writes(Shards& shards, Weights& weights, const std::set<int>& parameters) {
  for (const int parameter : parameters) {
    // A bf16 master is the weight plus its low bits, so it follows by itself.
    if (shards.layout().parameters()[parameter].format != Format::kF16) continue;
    const Values values = shards.read_weights(parameter);
    if (!values.rest.defined() || weights.edits().find(parameter) != nullptr) continue;
    const at::Tensor written = values.rest.to(at::kHalf) != values.narrow;
    if (!written.any().item<bool>()) continue;
    WriteBuffer& buffer = weights.edits().start(parameter, Edit::kAny);
    weights.edits().add_low_bits(parameter);
    buffer.rest.tensor.copy_(at::where(written, values.narrow.to(at::kFloat), values.rest));
    buffer.rest_source = EditSource::kExact;
  }
}

void require_equal_copies(Shards& shards, Weights& weights, const Assembly& assembly,
                          const std::set<int>& parameters, const std::string& call) {
  std::vector<uint64_t> own;
  own.reserve(parameters.size());
  for (const int parameter : parameters) {
    own.push_back(weights.is_hollow(parameter) ? 0 : hash_of(weights.read_shards(parameter)));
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
           assembly.ranks()[rank], " with different values of parameter '", weights.name(parameter),
           "'; make it on all ranks, or make the array and write to it inside a "
           "`with aliquot.gathered(model):` that all ranks enter");
    }
    ++index;
  }
}

}  // namespace aliquot
