#include "params/edits.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/where.h>

#include <map>

#include "params/weight_locks.h"

namespace aliquot {
namespace {

// Ranks that compute an edit with different kernels or thread counts differ by rounding.
constexpr double kRelativeTolerance = 1e-5;
constexpr double kHalfTolerance = 0x1p-7;
constexpr double kAbsoluteTolerance = 1e-8;

/// The ranks of a shard group that have edited one parameter, and what their edits have in common.
struct Editors {
  std::vector<int> ranks;
  uint64_t hash = 0;
  bool alike = true;
  bool only_rows = true;
  EditSource source = EditSource::kRounded;
};

std::map<int, Editors> by_parameter(const std::vector<EditReports>& reports) {
  std::map<int, Editors> edited;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const EditReport& report : reports[rank]) {
      Editors& editors = edited[report.parameter];
      editors.alike = editors.alike && (editors.ranks.empty() || editors.hash == report.hash);
      editors.only_rows = editors.only_rows && report.edit == Edit::kRows;
      editors.source = std::min(editors.source, report.source);
      editors.hash = report.hash;
      editors.ranks.push_back(rank);
    }
  }
  return edited;
}

bool unanimous(const Editors& editors, const Shards& shards) {
  return editors.alike && std::ssize(editors.ranks) == shards.communicator().size();
}

/// Whether an edit has changed nothing, as after swapping other weights in and the old ones back.
bool is_undone(Shards& shards, Weights& weights, int parameter) {
  const Values base = shards.read_weights(parameter);
  const WriteBuffer& own = *weights.edits().find(parameter);
  if (own.source() != EditSource::kRounded) return widen(own.values()).equal(widen(base));
  return own.weights.tensor.equal(base.stored);
}

/// For edits that not all ranks made alike: forgets those that changed nothing, and throws if a
/// rank has made gradients from weights that another had changed.
void review(Shards& shards, Weights& weights, std::map<int, Editors>& edited, bool trained,
            const std::string& call) {
  struct Review {
    std::vector<int> undone;
    std::vector<int> stale;

    auto fields() { return std::tie(undone, stale); }
  } own;
  const int me = shards.communicator().rank();
  for (const auto& [parameter, editors] : edited) {
    if (unanimous(editors, shards)) continue;
    bool mine = std::ranges::count(editors.ranks, me) > 0;
    if (mine && is_undone(shards, weights, parameter)) {
      own.undone.push_back(parameter);
      mine = false;
    }
    if (!mine && !editors.only_rows && trained && weights.residency().was_used(parameter))
      own.stale.push_back(parameter);
  }
  const std::vector<Review> all = shards.all_gather_object(call, own);
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const int parameter : all[rank].undone) std::erase(edited.at(parameter).ranks, rank);
  }
  const std::vector<int>& names = shards.communicator().job_ranks();
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const int parameter : all[rank].stale) {
      std::vector<int> editors = edited.at(parameter).ranks;
      for (int& editor : editors) editor = names[editor];
      if (!editors.empty()) fail(stale_weights(editors, names[rank], weights.name(parameter)));
    }
  }
}

at::Tensor reconcile(Shards& shards, Weights& weights, int parameter, const Editors& editors) {
  const at::Tensor base = widen(shards.read_weights(parameter));
  const at::Tensor own = exact_weights(shards, weights, parameter);
  at::Tensor merged;
  for (const int rank : editors.ranks) {
    const at::Tensor theirs = own.clone();
    shards.barrier("the merging of edited weights");
    shards.broadcast(theirs, rank);
    if (!merged.defined()) {
      merged = theirs;
    } else if (editors.only_rows) {
      merged = at::where(merged == base, theirs, merged);
    } else if (hash_of(theirs) != hash_of(merged) && !are_same_edit(theirs, merged)) {
      const std::vector<int>& names = shards.communicator().job_ranks();
      fail(different_edits(names[editors.ranks.front()], names[rank], weights.name(parameter)));
    }
  }
  return merged;
}

/// Collective, once the edits are written. Gives weights that were put back their old low bits.
void restore_masters(Shards& shards, MasterBackup& backup, const std::map<int, Editors>& edited,
                     const std::string& call) {
  std::vector<int> parameters;
  std::set<int> unmatched;
  for (const auto& [parameter, editors] : edited) {
    if (editors.source == EditSource::kExact ||
        !is_half(shards.layout().parameters()[parameter].format)) {
      continue;
    }
    parameters.push_back(parameter);
    if (editors.source != EditSource::kRounded || !backup.matches(parameter))
      unmatched.insert(parameter);
  }
  if (parameters.empty()) return;
  for (auto& of_rank : shards.all_gather_object(call, unmatched)) unmatched.merge(of_rank);
  for (const int parameter : parameters) backup.restore(parameter, !unmatched.contains(parameter));
}

void commit(Shards& shards, Weights& weights, const std::map<int, Editors>& edited,
            const std::string& call) {
  if (edited.empty()) return;
  const WeightWriteLock alone;
  MasterBackup& backup = weights.master_backup();
  std::vector<int> parameters;
  for (const auto& [parameter, editors] : edited) {
    if (!editors.ranks.empty()) backup.keep(parameter);
    if (unanimous(editors, shards)) {
      shards.store().write_edit(parameter, weights.edits().find(parameter)->values());
    } else if (!editors.ranks.empty()) {
      shards.store().write_weights(parameter, reconcile(shards, weights, parameter, editors));
    }
    // Now, as the next parameter's edits may conflict.
    weights.numpy().accept_changes(parameter);
    parameters.push_back(parameter);
  }
  restore_masters(shards, backup, edited, call);
  shards.barrier(call);
  weights.refresh_after_edits(parameters);
}

}  // namespace

uint64_t hash_of(const at::Tensor& flat) {
  return flat.defined() ? checksum_of(flat.cpu()) : 0;
}

bool are_same_edit(const at::Tensor& one, const at::Tensor& other) {
  const at::ScalarType type =
      (one.element_size() < other.element_size() ? one : other).scalar_type();
  const double relative = is_half(format_of(type)) ? kHalfTolerance : kRelativeTolerance;
  return at::allclose(one.to(type), other.to(type), relative, kAbsoluteTolerance, true);
}

std::string stale_weights(const std::vector<int>& editors, int rank, const std::string& name) {
  return concat(name_ranks(editors), " changed parameter '", name, "' in place, but rank ", rank,
                " trained on the old value; make the change on all ranks, or inside "
                "`with aliquot.gathered(model):` entered by all ranks");
}

std::string different_edits(int rank, int other_rank, const std::string& name) {
  return concat(
      "rank ", rank, " and rank ", other_rank, " wrote different values to parameter '", name,
      "'; make the same change on all ranks (with the same seed, if it is random), or make it "
      "on one rank inside `with aliquot.gathered(model):`");
}

EditReports report_edits(Weights& weights) {
  EditReports reports;
  for (int parameter = 0; parameter < weights.count(); ++parameter) {
    const WriteBuffer* buffer = weights.edits().find(parameter);
    if (buffer == nullptr || buffer->edit == Edit::kNone) continue;
    reports.push_back({parameter, buffer->edit,
                       hash_of(buffer->weights.tensor) + 31 * hash_of(buffer->low_bits.tensor),
                       buffer->source()});
  }
  return reports;
}

void merge_edits(Shards& shards, Weights& weights, const std::vector<EditReports>& reports,
                 bool trained, const std::string& call) {
  std::map<int, Editors> edited = by_parameter(reports);
  if (edited.empty()) return;
  review(shards, weights, edited, trained, call);
  commit(shards, weights, edited, call);
}

bool try_merge_edits(Shards& shards, Weights& weights) {
  const std::string call = "an in-place change of the weights";
  weights.refuse_lost_writes();
  std::map<int, Editors> edited =
      by_parameter(shards.try_all_gather_object(call, report_edits(weights)));
  // A rank that has not made an edit may be just about to.
  std::erase_if(edited, [&](const auto& entry) { return !unanimous(entry.second, shards); });
  commit(shards, weights, edited, call);
  for (const auto& [parameter, editors] : edited) weights.edits().note_merged(parameter);
  return !edited.empty();
}

at::Tensor exact_weights(Shards& shards, Weights& weights, int parameter) {
  WriteBuffer* buffer = weights.edits().find(parameter);
  const bool edited = buffer != nullptr && buffer->edit != Edit::kNone;
  if (edited) weights.edits().add_low_bits(parameter);
  const Values values = edited ? buffer->values() : shards.read_weights(parameter);
  // Packed codes may lie in a 16-bit dtype.
  const bool has_values = shards.layout().parameters()[parameter].format != Format::kOther;
  return has_values ? widen(values) : values.stored.clone();
}

}  // namespace aliquot
