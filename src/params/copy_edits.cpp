#include "params/copy_edits.h"

namespace aliquot {
namespace {

struct CopyEdit {
  /// The write buffers' hashes, by global rank. Nothing for an edit that was merged already.
  std::map<int, std::optional<uint64_t>> hashes;
  bool only_rows = true;
};

/// Whether all of `ranks` that hold the parameter wrote the same as the others with its elements.
bool is_alike_everywhere(const Grid& grid, const std::vector<int>& ranks,
                         const LocalShard& local_shard, const CopyEdit& edit) {
  std::set<int> pipeline_ranks;
  for (const int leader : local_shard.replica_leaders)
    pipeline_ranks.insert(grid.place(leader).pipeline_rank);
  std::map<int, uint64_t> by_part;
  for (const int rank : ranks) {
    const Grid::Place place = grid.place(rank);
    if (!pipeline_ranks.contains(place.pipeline_rank)) continue;
    const auto found = edit.hashes.find(rank);
    if (found == edit.hashes.end() || !found->second) return false;
    const int part = local_shard.split.is_whole() ? 0 : place.tensor;
    if (by_part.try_emplace(part, *found->second).first->second != *found->second) return false;
  }
  return true;
}

/// Under local SGD, step groups may each make an edit in their own way, which may change nothing.
bool is_made_in_every_step_group(const Grid& grid, const Communicator& subgroup,
                                 const std::vector<RankEdits>& all, int parameter,
                                 const CopyEdit& edit) {
  std::map<int, bool> made;
  for (size_t place = 0; place < all.size(); ++place) {
    const int rank = subgroup.job_ranks()[place];
    made[grid.shard_groups[rank]] |=
        edit.hashes.contains(rank) || all[place].touched.contains(parameter);
  }
  return std::ranges::all_of(made, [](const auto& group) { return group.second; });
}

/// Gives the value of the first of the `leaders`' groups that edited it, to the others' ranks.
at::Tensor pass_on_edit(Shards& shards, Weights& weights, int parameter, const CopyEdit& edit,
                        const std::vector<int>& leaders, bool trained, std::string& objection) {
  const Mesh& mesh = shards.mesh();
  const LocalShard& local_shard = shards.local_shard(parameter);
  const std::string& name = weights.name(parameter);
  const std::string key = concat("the edit of ", parameter);
  const int me = mesh.world().rank();
  std::map<int, int> editors;
  for (const auto& [rank, hash] : edit.hashes) {
    const int leader = mesh.grid().data_group(rank).front();
    if (std::ranges::count(leaders, leader) > 0) editors.try_emplace(leader, rank);
  }
  if (!local_shard.held || editors.empty()) return {};
  const auto [source, editor] = *editors.begin();
  const int own_leader = mesh.data().job_ranks().front();
  if (me == source) {
    const at::Tensor value = exact_weights(shards, weights, parameter);
    for (const int leader : leaders) {
      if (leader == source) continue;
      for (const int rank : mesh.grid().data_group(leader)) {
        mesh.p2p().send(rank, key, {{}, {value}});
      }
    }
  }
  if (own_leader == source) return {};
  at::Tensor value = mesh.p2p().receive(key, concat("the edit of '", name, "'")).tensors.at(0);
  if (edit.only_rows) return value;
  if (!editors.contains(own_leader)) {
    if (trained && weights.residency().was_used(parameter))
      objection = stale_weights({editor}, me, name);
  } else if (!are_same_edit(value, exact_weights(shards, weights, parameter))) {
    objection = different_edits(editor, editors.at(own_leader), name);
  }
  return value;
}

}  // namespace

void spread_edits(Shards& shards, Weights& weights, const Communicator& subgroup,
                  const std::vector<RankEdits>& all, bool trained, const std::string& call) {
  std::map<int, CopyEdit> edits;
  for (size_t place = 0; place < all.size(); ++place) {
    const int rank = subgroup.job_ranks()[place];
    for (const EditReport& report : all[place].buffered) {
      CopyEdit& edit = edits[report.parameter];
      edit.hashes[rank] = report.hash;
      edit.only_rows = edit.only_rows && report.edit == Edit::kRows;
    }
    for (const int parameter : all[place].merged) edits[parameter].hashes[rank] = std::nullopt;
  }
  for (const auto& [parameter, edit] : edits) {
    const LocalShard& local_shard = shards.local_shard(parameter);
    const Grid& grid = shards.mesh().grid();
    const bool apart =
        grid.local_sgd && is_made_in_every_step_group(grid, subgroup, all, parameter, edit);
    const std::vector<int>& leaders =
        apart ? local_shard.step_leaders : local_shard.replica_leaders;
    if (leaders.size() < 2 || is_alike_everywhere(grid, subgroup.job_ranks(), local_shard, edit))
      continue;
    std::string objection;
    const at::Tensor value =
        pass_on_edit(shards, weights, parameter, edit, leaders, trained, objection);
    for (const std::string& each : shards.all_gather_object(subgroup, call, objection)) {
      if (!each.empty()) fail(each);
    }
    if (value.defined()) {
      weights.master_backup().keep(parameter);
      shards.store().write_weights(parameter, value);
    }
    shards.barrier(subgroup, call);
    weights.refresh_after_edits({parameter});
  }
}

}  // namespace aliquot
