#include "state_dict/deferred_reads.h"

#include "checkpoint/parts.h"
#include "checkpoint/restore.h"
#include "init/quantising.h"
#include "io/checksum.h"
#include "model/agreement.h"
#include "params/weights.h"

namespace aliquot {

DeferredReads::DeferredReads(const ParameterTable& table, const std::vector<bool>& provided,
                             Communicator& world)
    : table_(table) {
  std::vector<uint64_t> origins(table.size());
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    if (provided[parameter]) continue;
    const std::optional<Source> source = deferred_source(table.tensors[parameter]);
    if (!source) continue;
    origins[parameter] = checksum(source->name);
    sources_.emplace(parameter, *source);
  }
  for (const std::vector<uint64_t>& of_rank : world.all_gather_object(kPrepare, origins)) {
    std::erase_if(sources_, [&](auto& each) { return of_rank[each.first] != origins[each.first]; });
  }
}

void DeferredReads::read(Shards& shards, const std::set<int>& as_trained) const {
  const Scratch scratch;
  for (const auto& [parameter, whole] : sources_) {
    const LocalShard& shard = shards.local_shard(parameter);
    if (!shard.held) continue;
    const at::ScalarType type = table_.tensors[parameter].scalar_type();
    const Source source =
        as_trained.contains(parameter) ? mapped(whole, type, round_as_trained) : whole;
    restore(shards.store(), StateKind::kWeights, parameter, {}, part_of(source, shard), scratch);
  }
}

}  // namespace aliquot
