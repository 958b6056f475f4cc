#include "checkpoint/history.h"

#include "base/error.h"

namespace aliquot {
namespace {

/// A job may give every checkpoint a folder of its own, and each lock is an open file.
constexpr size_t kMostLockedFolders = 16;
/// Runs before these are forgotten, so their checkpoints are no longer pruned.
constexpr size_t kLongestLineage = 1000;

Path canonical_folder(const Path& folder) {
  return std::filesystem::weakly_canonical(std::filesystem::absolute(folder)) / "";
}

}  // namespace

void SaveHistory::resume(const Manifest& manifest) {
  lineage_ = manifest.lineage.empty() ? Lineage{manifest.origin()} : manifest.lineage;
  running_ = false;
}

Lineage SaveHistory::extend(const std::string& id) {
  if (!std::exchange(running_, true)) {
    if (lineage_.size() >= kLongestLineage) lineage_.erase(lineage_.begin());
    lineage_.push_back({id, 0});
    own_runs_.insert(id);
  }
  ++lineage_.back().saves;
  return lineage_;
}

bool SaveHistory::is_own(const Manifest& manifest) const {
  return includes_run(lineage_, manifest.origin()) || own_runs_.contains(manifest.origin().id);
}

void SaveHistory::acknowledge(const Path& folder) {
  const std::vector<Path> found = find_checkpoints(folder);
  visits_[canonical_folder(folder)].number = found.empty() ? 0 : checkpoint_number(found.front());
}

void SaveHistory::name_what_is_left(const Path& folder, bool pruning) const {
  std::vector<std::string> others;
  for (const Path& path : numbered_folders(folder)) {
    const CheckpointState state = state_of_checkpoint(path);
    if (state == CheckpointState::kIncomplete) {
      notice(concat(path.string(), " has no ", kManifestName,
                    " and is not known to be an unfinished save, so it is left as it is"));
    }
    if (state != CheckpointState::kFinished || !pruning) continue;
    const std::optional<Manifest> manifest = try_read_manifest(path);
    if (!manifest || !is_own(*manifest)) others.push_back(path.filename());
  }
  if (others.empty()) return;
  notice(concat("keep= leaves ", list_some(others), " in ", folder.string(),
                ", as this run is not known to descend from ", others.size() > 1 ? "them" : "it"));
}

Claim SaveHistory::claim(const Path& folder, const std::map<std::string, Shape>& model,
                         bool pruning) {
  refuse_dangling_link(folder);
  make_folder(folder);
  const std::shared_ptr<const Descriptor> lock = lock_folder(folder);
  const Path key = canonical_folder(folder);
  // This finds the jobs that the lock does not reach, and other models of this process.
  for (const Path& path : visits_.contains(key) ? find_checkpoints(folder) : std::vector<Path>()) {
    if (checkpoint_number(path) <= visits_.at(key).number) break;
    const std::optional<Manifest> manifest = try_read_manifest(path);
    if (!manifest || is_own(*manifest) || manifest->parameter_shapes() != model) continue;
    fail("another job or model has saved ", path.string(),
         " while this one was using that folder; give each its own folder");
  }
  acknowledge(folder);
  if (!std::exchange(visits_.at(key).saved, true)) name_what_is_left(folder, pruning);
  std::erase(locks_, lock);
  locks_.push_front(lock);
  if (locks_.size() > kMostLockedFolders) locks_.pop_back();
  return Claim::start(folder);
}

Path SaveHistory::choose(const Path& folder) const {
  Path newest = newest_checkpoint(folder);
  const auto visit = visits_.find(canonical_folder(folder));
  if (visit == visits_.end() || !visit->second.saved) return newest;
  const auto is_own_run = [&](const SaveRun& run) { return own_runs_.contains(run.id); };
  for (const Path& path : find_checkpoints(folder)) {
    const std::optional<Manifest> manifest = try_read_manifest(path);
    // A damaged one is for the reader to refuse.
    if (manifest && !is_own(*manifest) && std::ranges::none_of(manifest->lineage, is_own_run)) {
      continue;
    }
    if (path != newest) {
      notice(concat(newest.string(), " is another job's or model's; taking ", path.string()));
    }
    return path;
  }
  return newest;
}

}  // namespace aliquot
