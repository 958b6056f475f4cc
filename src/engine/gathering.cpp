// Runtime's whole parameters, where a rank's data group may hold a part of one or none.
#include <ATen/ops/empty.h>

#include "engine/lender.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "params/edits.h"

namespace aliquot {
namespace {

constexpr const char* kEnterGathered = "aliquot.gathered()";
constexpr const char* kLeaveGathered = "the end of aliquot.gathered()";

/// A parameter that one rank changed while it was gathered.
struct GatheredEdit {
  int parameter = 0;
  uint64_t hash = 0;
  bool hollow = false;

  auto fields() { return std::tie(parameter, hash, hollow); }
};

uint64_t hash_as_kept(const Weights& weights, int parameter, const at::Tensor& whole) {
  return hash_of(flat_in_order(whole, memory_order(weights.shown_form(parameter))));
}

/// Collective over the job. Turns the changes that any rank made to its hollow parameters into
/// drafts at the ranks that hold them.
void draft_hollow_edits(Shards& shards, Weights& weights, std::map<int, at::Tensor> changed) {
  for (const EditReport& report : report_edits(weights)) {
    if (weights.is_hollow(report.parameter)) continue;
    changed[report.parameter] =
        weights.unflatten(report.parameter, weights.find_draft(report.parameter)->shown.tensor);
  }
  std::vector<GatheredEdit> own;
  own.reserve(changed.size());
  for (const auto& [parameter, whole] : changed) {
    own.push_back(
        {parameter, hash_as_kept(weights, parameter, whole), weights.is_hollow(parameter)});
  }
  struct Versions {
    /// By hash: the first rank that has it.
    std::map<uint64_t, int> ranks;
    bool from_hollow = false;
    bool from_holder = false;
  };
  std::map<int, Versions> edited;
  const auto all = shards.meet_all(kLeaveGathered, own);
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const GatheredEdit& edit : all[rank]) {
      Versions& versions = edited[edit.parameter];
      versions.ranks.try_emplace(edit.hash, rank);
      (edit.hollow ? versions.from_hollow : versions.from_holder) = true;
    }
  }
  for (const auto& [parameter, versions] : edited) {
    if (!versions.from_hollow) continue;
    std::set<int> editors;
    for (const auto& [hash, rank] : versions.ranks) editors.insert(rank);
    at::Tensor first;
    for (const int editor : editors) {
      const at::Tensor given = editor == shards.mesh().world().rank()
                                   ? changed.at(parameter)
                                   : at::empty({0}, weights.form(parameter).options());
      const at::Tensor value = shards.mesh().everyone().all_gather(given, kLeaveGathered)[editor];
      if (!first.defined()) {
        first = value;
      } else if (!are_same_edit(first, value, value.scalar_type())) {
        fail(different_edits(*editors.begin(), editor,
                             shards.layout().parameters()[parameter].name));
      }
    }
    // A holder's own draft may have more precision, and reaches the other holders as any edit does.
    if (!versions.from_holder) weights.write_part(parameter, first);
    changed.erase(parameter);
  }
}

}  // namespace

at::Tensor Runtime::gather_whole(int parameter, const std::function<at::Tensor()>& own,
                                 const std::string& call) {
  const Weights& weights = binding_->weights();
  const at::Tensor& form = weights.shown_form(parameter);
  if (!mesh_->splits_model()) return weights.unflatten(parameter, own());
  const Portion& portion = shards().portion(parameter);
  const bool source = portion.first && shards().channel().rank() == 0;
  const std::vector<at::Tensor> all =
      mesh_->everyone().all_gather(source ? own() : at::empty({0}, form.options()), call);
  if (portion.split.is_whole()) {
    return all[portion.sources.front()].as_strided(form.sizes(), form.strides());
  }
  std::vector<at::Tensor> parts;
  parts.reserve(portion.sources.size());
  for (const int rank : portion.sources) parts.push_back(all[rank]);
  return portion.join(parts);
}

void Runtime::open(const std::optional<std::vector<at::Tensor>>& only) {
  const EngineScope scope;
  Weights& weights = binding_->weights();
  lender_->require_idle(kEnterGathered);
  // Ranks that are all here have no update on its way, which would look like an edit.
  if (server_ && !weights.is_open()) meet(kEnterGathered, {});
  if (mesh_->splits_model() && !weights.is_open()) {
    meet(kEnterGathered, {});
    for (int parameter = 0; parameter < weights.count(); ++parameter) {
      const Holding& holding = arranged_.arrangement.holdings[parameter];
      const bool everywhere = std::ssize(holding.positions) == mesh_->grid().positions();
      if (everywhere && holding.split.is_whole()) continue;
      const Layout::Parameter& entry = shards().layout().parameters()[parameter];
      const auto own = [&] { return shards().read(Plane::kWeights, entry.unit, entry.range); };
      const at::Tensor whole = gather_whole(parameter, own, kEnterGathered);
      if (!weights.is_hollow(parameter)) continue;
      weights.fill_hollow(parameter, whole);
      filled_[parameter] = hash_as_kept(weights, parameter, whole);
    }
  }
  const bool some = only && !server_ && !mesh_->splits_model();
  std::vector<int> parameters(some ? only->size() : weights.count());
  for (int i = 0; i < std::ssize(parameters); ++i) parameters[i] = some ? index_of((*only)[i]) : i;
  weights.open(parameters);
}

void Runtime::close(bool share) {
  const EngineScope scope;
  Weights& weights = binding_->weights();
  weights.close();
  if (weights.is_open()) return;
  std::map<int, at::Tensor> changed;
  for (const auto& [parameter, hash] : std::exchange(filled_, {})) {
    const at::Tensor whole = weights.empty_hollow(parameter);
    if (hash_as_kept(weights, parameter, whole) != hash) changed[parameter] = whole;
  }
  const auto keep_changes = [&] {
    for (const auto& [parameter, whole] : changed) weights.write_part(parameter, whole);
  };
  if (!share) return keep_changes();
  try {
    weights.notice_raw_edits();
  } catch (const Error&) {
    keep_changes();
    throw;
  }
  if (mesh_->splits_model()) {
    draft_hollow_edits(shards(), weights, std::move(changed));
    return meet(kLeaveGathered, {});
  }
  if (server_) return meet(kLeaveGathered, {});
  // A rank that only looked needs nothing from the others, who may have gone.
  const EditReports own = report_edits(weights);
  if (own.empty() && shards().channel().sequencer().failed()) return;
  if (!mesh_->is_flat()) {
    if (!mesh_->offer(kLeaveGathered, {}).empty()) meet(kLeaveGathered, {});
    return;
  }
  merge_edits(shards(), weights, shards().offer(kLeaveGathered, own),
              binding_->gradients().any_taken(), kLeaveGathered);
}

}  // namespace aliquot
