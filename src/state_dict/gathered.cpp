// FullView's part in `aliquot.gathered()`.
#include <ATen/ops/empty.h>

#include <numeric>

#include "model/agreement.h"
#include "params/edits.h"
#include "state_dict/full_view.h"

namespace aliquot {
namespace {

constexpr const char* kEnterGathered = "aliquot.gathered()";
constexpr const char* kLeaveGathered = "the end of aliquot.gathered()";

/// A parameter that one rank changed while it was gathered.
struct GatheredEdit {
  int parameter = 0;
  uint64_t hash = 0;
  bool non_local = false;

  auto fields() { return std::tie(parameter, hash, non_local); }
};

uint64_t hash_as_kept(const Weights& weights, int parameter, const at::Tensor& whole) {
  return hash_of(flat_in_order(whole, memory_order(weights.user_meta(parameter))));
}

uint32_t version_of(const Weights& weights, int parameter) {
  return version_counter(weights.user_tensor(parameter)).current_version();
}

/// Collective over the job, under local SGD. An edit that only some groups make reaches the others,
/// and a write through `.data` that changes nothing cannot be told from none. `edited` has this
/// rank's edits of split weights, each with whether it went around the version counter.
void refuse_ambiguous_edits(Shards& shards, const std::vector<std::array<int, 2>>& edited) {
  const std::vector<int>& groups = shards.mesh().grid().shard_groups;
  const auto all = shards.world_all_gather_object(kLeaveGathered, edited);
  std::map<int, std::set<int>> editing_groups;
  std::map<int, int> unversioned;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    for (const auto& [parameter, around] : all[rank]) {
      editing_groups[parameter].insert(groups[rank]);
      unversioned[parameter] += around;
    }
  }
  const std::set<int> every_group(groups.begin(), groups.end());
  for (const auto& [parameter, ranks] : unversioned) {
    if (ranks < 2 || editing_groups[parameter] == every_group) continue;
    fail("parameter '", shards.layout().parameters()[parameter].name,
         "' was changed through .data or NumPy in some of average_every's groups and not in "
         "others, which may or may not be meant to keep their own values; write to the parameter "
         "itself under torch.no_grad(), or on one rank only. The block's changes to split weights "
         "were dropped, and its others kept");
  }
}

/// Collective over the step group. Turns the changes that any rank made to its non-local parameters
/// into write buffers at the ranks that hold them.
void send_edits_to_holders(Shards& shards, Weights& weights, std::map<int, at::Tensor> changed) {
  for (const EditReport& report : report_edits(weights)) {
    if (weights.is_non_local(report.parameter)) continue;
    changed[report.parameter] =
        weights.unflatten(report.parameter, weights.edits().find(report.parameter)->weights.tensor);
  }
  std::vector<GatheredEdit> own;
  own.reserve(changed.size());
  for (const auto& [index, whole] : changed)
    own.push_back({index, hash_as_kept(weights, index, whole), weights.is_non_local(index)});
  struct Versions {
    /// By hash: the first rank that has those values.
    std::map<uint64_t, int> ranks;
    bool from_non_holder = false;
    bool from_holder = false;
  };
  std::map<int, Versions> edited;
  const Subgroup group = shards.mesh().step_group();
  const auto all = shards.all_gather_object(group, kLeaveGathered, own);
  for (const int rank : group.ranks()) {
    for (const GatheredEdit& edit : all[group.place_of(rank)]) {
      Versions& versions = edited[edit.parameter];
      versions.ranks.try_emplace(edit.hash, rank);
      (edit.non_local ? versions.from_non_holder : versions.from_holder) = true;
    }
  }
  for (const auto& [parameter, versions] : edited) {
    if (!versions.from_non_holder) continue;
    std::set<int> editors;
    for (const auto& [hash, rank] : versions.ranks) editors.insert(rank);
    at::Tensor first;
    for (const int editor : editors) {
      const at::Tensor given = editor == shards.mesh().world().rank()
                                   ? changed.at(parameter)
                                   : at::empty({0}, weights.local_meta(parameter).options());
      const at::Tensor value = shards.mesh().step_collectives().all_gather(
          given, kLeaveGathered)[group.place_of(editor)];
      if (!first.defined()) {
        first = value;
      } else if (!are_same_edit(first, value, value.scalar_type())) {
        fail(different_edits(*editors.begin(), editor,
                             shards.layout().parameters()[parameter].name));
      }
    }
    // A holder's own write buffer may have more precision, and reaches the other holders as any
    // edit does.
    if (!versions.from_holder) weights.edits().write_whole(parameter, first);
    changed.erase(parameter);
  }
}

}  // namespace

void FullView::enter_gathered(const std::optional<std::vector<at::Tensor>>& only) {
  Weights& weights = model_.weights();
  optimizer_.unfused.before_sync(kEnterGathered);
  // Ranks that are all here have no update on its way, which would look like an edit.
  if (needs_all_ranks() && !weights.edits().is_open()) model_.synchronize(kEnterGathered);
  if (model_.mesh()->splits_model() && !weights.edits().is_open()) {
    for (int parameter = 0; parameter < weights.count(); ++parameter) {
      const ParameterPlacement& placement = placements_[parameter];
      const bool everywhere =
          std::ssize(placement.pipeline_ranks) == model_.mesh()->grid().pipeline_ranks();
      if (everywhere && placement.split.is_whole()) continue;
      const Layout::Parameter& entry = model_.shards().layout().parameters()[parameter];
      const auto own = [&] {
        return model_.shards().read(StateKind::kWeights, entry.unit, entry.range);
      };
      const at::Tensor whole = model_.full_tensor(parameter, own, kEnterGathered);
      if (!weights.is_non_local(parameter)) continue;
      weights.materialize(parameter, whole);
      filled_[parameter] = {hash_as_kept(weights, parameter, whole),
                            version_of(weights, parameter)};
    }
  }
  if (only && !needs_all_ranks()) return weights.edits().open(model_.table().indices_of(*only));
  std::vector<int> parameters(weights.count());
  std::iota(parameters.begin(), parameters.end(), 0);
  weights.edits().open(parameters);
}

void FullView::leave_gathered(bool share) {
  Weights& weights = model_.weights();
  weights.edits().close();
  if (weights.edits().is_open()) return;
  std::map<int, at::Tensor> changed;
  std::vector<std::array<int, 2>> split_edits;
  const bool local_sgd = model_.mesh()->grid().local_sgd;
  for (const auto& [parameter, filled] : std::exchange(filled_, {})) {
    // Under local SGD, a group that writes its own values again must not be given another's.
    const bool written = local_sgd && version_of(weights, parameter) != filled.second;
    const at::Tensor whole = weights.dematerialize(parameter);
    if (!written && hash_as_kept(weights, parameter, whole) == filled.first) continue;
    changed[parameter] = whole;
    if (!placements_[parameter].split.is_whole()) split_edits.push_back({parameter, int{!written}});
  }
  const auto keep_changes = [&] {
    for (const auto& [parameter, whole] : changed) weights.edits().write_whole(parameter, whole);
  };
  if (!share) return keep_changes();
  try {
    weights.notice_raw_edits();
  } catch (const Error&) {
    keep_changes();
    throw;
  }
  if (model_.mesh()->splits_model()) {
    if (local_sgd) refuse_ambiguous_edits(model_.shards(), split_edits);
    run_collectively(model_.shards(), kLeaveGathered,
                     [&] { send_edits_to_holders(model_.shards(), weights, std::move(changed)); });
  }
  if (needs_all_ranks()) return model_.synchronize(kLeaveGathered);
  // A rank that only looked needs nothing from the others, who may have gone.
  const EditReports own = report_edits(weights);
  if (own.empty() && model_.shards().communicator().sequencer().failed()) return;
  if (!model_.mesh()->is_flat()) {
    if (!model_.mesh()->try_all_gather_object(kLeaveGathered, {}).empty())
      model_.synchronize(kLeaveGathered);
    return;
  }
  merge_edits(model_.shards(), weights, model_.shards().try_all_gather_object(kLeaveGathered, own),
              model_.gradients().any_taken(), kLeaveGathered);
}

}  // namespace aliquot
