// Looks for signs that a folder has been trained in before.
#include <fnmatch.h>

#include <array>
#include <deque>

#include "base/error.h"
#include "checkpoint/folder.h"

namespace aliquot {
namespace {

/// The Trainer's layout, `checkpoint-500/aliquot/save-000001`, is the deepest.
constexpr int kDeepestSearch = 3;
/// The folder may hold a data set too.
constexpr int kMostEntriesSearched = 20'000;

/// As DeepSpeed, the Trainer, accelerate, Lightning, torch.distributed.checkpoint and the usual
/// torch.save loop name theirs.
bool is_other_librarys_checkpoint(const std::string& name) {
  static constexpr std::array kPatterns{
      "*_model_states.pt", "*_optim_states.pt", "trainer_state.json",
      "optimizer.pt",      "optimizer.bin",     "*.ckpt",
      "*.distcp",          "checkpoint*.pt*",   "ckpt*.pt*"};
  return std::ranges::any_of(
      kPatterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; });
}

template <class... Parts>
[[noreturn]] void refuse_fresh_start(const Path& folder, const Parts&... parts) {
  fail("missing_ok would start afresh, but ", folder.string(), " is not fresh: ", parts...,
       ". To start afresh, name another folder");
}

void refuse_if_checkpoint(const Path& folder, const Path& path) {
  const CheckpointState state = state_of_checkpoint(path);
  if (state == CheckpointState::kIncomplete) {
    refuse_fresh_start(folder, path.string(), " has no ", kManifestName,
                       "; if it is being copied or is not mounted, wait for that");
  }
  if (state == CheckpointState::kFinished) {
    refuse_fresh_start(folder, "there is the checkpoint ", path.string(),
                       "; name that, or the folder that holds it, to resume");
  }
}

}  // namespace

void require_fresh_folder(const Path& folder) {
  refuse_dangling_link(folder);
  std::error_code error;
  if (checkpoint_number(folder) > 0) {
    refuse_if_checkpoint(folder, folder);
    for (const Path& beside : find_checkpoints(folder_of(folder))) {
      refuse_if_checkpoint(folder, beside);
    }
    return;
  }
  for (const Path& path : numbered_folders(folder)) refuse_if_checkpoint(folder, path);
  if (std::filesystem::is_regular_file(folder / "latest", error)) {
    refuse_fresh_start(folder,
                       "it has DeepSpeed's layout, with a file `latest`; resume with the DeepSpeed "
                       "engine's load_checkpoint, or name the folder of the tag in that file");
  }
  int searched = 0;
  for (std::deque<std::pair<Path, int>> queue{{folder, 0}}; !queue.empty(); queue.pop_front()) {
    const auto [here, depth] = queue.front();
    for (const auto& entry : std::filesystem::directory_iterator(here, error)) {
      if (++searched > kMostEntriesSearched) return;
      const std::string name = entry.path().filename();
      if (name.starts_with("rank-") && is_checkpoint_file(name)) refuse_if_checkpoint(folder, here);
      if (is_other_librarys_checkpoint(name)) {
        refuse_fresh_start(folder, entry.path().string(),
                           " is another library's checkpoint; resume with that library, or give "
                           "its weights to prepare as weights=");
      }
      if (depth == 0 && name.starts_with("save-")) refuse_dangling_link(entry.path());
      if (depth < kDeepestSearch && entry.is_directory(error)) {
        queue.emplace_back(entry.path(), depth + 1);
      }
    }
  }
}

}  // namespace aliquot
