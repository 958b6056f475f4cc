// FullView's part in `aliquot.gathered()`.
#include <ATen/ops/empty.h>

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
  EditSource source = EditSource::kExact;

  auto fields() { return std::tie(parameter, hash, non_local, source); }
};

/// Collective over the step group. Turns the changes that any rank made to its non-local parameters
/// into write buffers at the ranks that hold them.
void send_edits_to_holders(Shards& shards, Weights& weights, std::map<int, WholeEdit> changed) {
  const auto values_of = [&](int parameter) {
    if (weights.is_non_local(parameter)) return changed.at(parameter).values;
    const Values own = weights.edits().find(parameter)->values();
    return weights.unflatten(parameter, own.low_bits.defined() ? widen(own) : own.stored);
  };
  std::vector<GatheredEdit> own;
  const auto report = [&](int parameter, EditSource source) {
    const Shape order = memory_order(weights.user_meta(parameter));
    own.push_back({parameter, hash_of(flat_in_order(values_of(parameter), order)),
                   weights.is_non_local(parameter), source});
  };
  for (const auto& [parameter, edit] : changed) report(parameter, edit.source);
  for (const EditReport& edit : report_edits(weights)) {
    if (!weights.is_non_local(edit.parameter)) report(edit.parameter, edit.source);
  }
  struct Versions {
    std::set<uint64_t> hashes;
    /// For each hash, the first rank that has it.
    std::vector<int> editors;
    bool from_non_holder = false;
    bool from_holder = false;
    EditSource source = EditSource::kRounded;
  };
  std::map<int, Versions> edited;
  const Communicator& group = shards.mesh().step_group();
  const auto all = shards.all_gather_object(group, kLeaveGathered, own);
  for (const int rank : group.job_ranks()) {
    for (const GatheredEdit& edit : all[group.rank_of(rank)]) {
      Versions& versions = edited[edit.parameter];
      if (versions.hashes.insert(edit.hash).second) versions.editors.push_back(rank);
      versions.source = std::min(versions.source, edit.source);
      (edit.non_local ? versions.from_non_holder : versions.from_holder) = true;
    }
  }
  for (const auto& [parameter, versions] : edited) {
    if (!versions.from_non_holder) continue;
    at::Tensor first;
    for (const int editor : versions.editors) {
      const at::Tensor given = editor == shards.mesh().world().rank()
                                   ? values_of(parameter)
                                   : at::empty({0}, weights.local_meta(parameter).options());
      const at::Tensor value =
          shards.mesh().step_group().all_gather(given, kLeaveGathered)[group.rank_of(editor)];
      if (!first.defined()) first = value;
      if (!first.is_same(value) && !are_same_edit(first, value))
        fail(different_edits(versions.editors.front(), editor, weights.name(parameter)));
    }
    // A holder's own write buffer reaches the other holders as any edit does.
    if (!versions.from_holder) weights.edits().write_whole(parameter, {first, versions.source});
    changed.erase(parameter);
  }
}

}  // namespace

void FullView::materialize_weights() {
  Shards& shards = model_.shards();
  Weights& weights = model_.weights();
  std::set<int> masters;
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    if (weights.has_master(parameter)) masters.insert(parameter);
  }
  const Communicator& group = shards.mesh().step_group();
  for (auto& more : shards.all_gather_object(group, kEnterGathered, masters)) masters.merge(more);
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    const ParameterPlacement& placement = placements_[parameter];
    const bool everywhere =
        std::ssize(placement.pipeline_ranks) == shards.mesh().grid().pipeline_ranks();
    if (everywhere && placement.split.is_whole()) continue;
    const auto rounded = [&] { return weights.read_shards(parameter); };
    const at::Tensor whole = masters.contains(parameter)
                                 ? model_.full_weights(parameter, kEnterGathered)
                                 : model_.full_tensor(parameter, rounded, kEnterGathered);
    if (weights.is_non_local(parameter)) weights.materialize(parameter, whole);
  }
}

void FullView::enter_gathered(const std::optional<std::vector<at::Tensor>>& only) {
  Weights& weights = model_.weights();
  optimizer_.unfused.before_sync(kEnterGathered);
  // Ranks that are all here have no update on its way, which would look like an edit.
  if (needs_all_ranks() && !weights.edits().is_open()) model_.synchronize(kEnterGathered);
  const std::vector<int> parameters =
      model_.table().indices_of(only && !needs_all_ranks() ? *only : model_.table().tensors);
  try {
    if (model_.mesh()->splits_model() && !weights.edits().is_open()) materialize_weights();
    weights.edits().open(parameters);
  } catch (...) {
    if (!weights.edits().is_open()) weights.dematerialize();
    throw;
  }
}

void FullView::leave_gathered(bool share) {
  Weights& weights = model_.weights();
  weights.edits().close();
  if (weights.edits().is_open()) return;
  std::map<int, WholeEdit> changed = weights.dematerialize();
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
