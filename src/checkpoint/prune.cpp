#include "checkpoint/prune.h"

#include "checkpoint/claim.h"
#include "checkpoint/reader.h"

namespace aliquot {
namespace {

struct KeptCheckpoint {
  Path path;
  std::multiset<std::string> optimizers;
  /// Whether every byte is right. Unset until that matters, as finding out reads them all.
  std::optional<bool> sound;
};

std::multiset<std::string> optimizer_names(const Manifest& manifest) {
  std::multiset<std::string> names;
  for (const Manifest::Optimizer& optimizer : manifest.optimizers) names.insert(optimizer.name);
  return names;
}

}  // namespace

void prune(const Path& newest, const Manifest& manifest, const Retention& retention) {
  if (!retention.keep) return;
  std::vector<KeptCheckpoint> kept{{newest, optimizer_names(manifest), true}};
  for (const Path& checkpoint : older_checkpoints(newest)) {
    const std::optional<Manifest> older = try_read_manifest(checkpoint);
    if (!older) continue;
    const SaveRun run = older->origin();
    const bool ancestor = includes_run(manifest.lineage, run);
    if (!ancestor && !retention.own_runs.contains(run.id)) continue;
    const std::multiset<std::string> optimizers = optimizer_names(*older);
    const auto replaces = [&](KeptCheckpoint& newer) {
      if (!std::ranges::includes(newer.optimizers, optimizers)) return false;
      if (!newer.sound.has_value()) newer.sound = passes_check(newer.path, true);
      return *newer.sound;
    };
    if (std::ssize(kept) >= *retention.keep && std::ranges::any_of(kept, replaces)) {
      if (!std::filesystem::is_symlink(checkpoint)) remove_checkpoint(checkpoint);
    } else if (ancestor && passes_check(checkpoint, false)) {
      kept.push_back({checkpoint, optimizers, std::nullopt});
    }
  }
}

}  // namespace aliquot
