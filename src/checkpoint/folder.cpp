#include "checkpoint/folder.h"

#include <fnmatch.h>

#include <iomanip>

#include "base/error.h"
#include "checkpoint/rank_file.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "save-";

bool is_dangling(const Path& path) {
  std::error_code error;
  return fs::is_symlink(path, error) && !fs::exists(path, error);
}

}  // namespace

Path checkpoint_path(const Path& folder, int64_t number) {
  return folder / concat(kPrefix, std::setfill('0'), std::setw(6), number);
}

int64_t checkpoint_number(const Path& path) {
  const std::string name = path.filename();
  if (!name.starts_with(kPrefix) || name.size() > kPrefix.size() + 15) return 0;
  const int64_t number = std::atoll(name.c_str() + kPrefix.size());
  return number > 0 && checkpoint_path("", number) == name ? number : 0;
}

std::vector<Path> numbered_folders(const Path& folder) {
  std::vector<Path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (checkpoint_number(entry.path()) > 0) found.push_back(entry.path());
  }
  if (error && error != std::errc::no_such_file_or_directory)
    fail_on_path("read the folder", folder, error.value());
  std::ranges::sort(found, std::greater(), checkpoint_number);
  return found;
}

bool is_finished(const Path& checkpoint) {
  std::error_code error;
  return fs::symlink_status(checkpoint / kManifestName, error).type() != fs::file_type::not_found;
}

bool is_checkpoint_file(std::string name) {
  const size_t partial = 1 + kHexDigits + NewFile::kSuffix.size();
  if (name.ends_with(NewFile::kSuffix) && name.size() > partial) name.resize(name.size() - partial);
  return name == kManifestName ||
         ::fnmatch("rank-[0-9][0-9][0-9][0-9][0-9].safetensors", name.c_str(), 0) == 0;
}

bool is_marker(const std::string& name) {
  return name.starts_with(kSavingMarker) || name == kRemovingMarker;
}

CheckpointState state_of_checkpoint(const Path& checkpoint) {
  if (is_finished(checkpoint)) return CheckpointState::kFinished;
  if (is_dangling(checkpoint)) return CheckpointState::kIncomplete;
  bool empty = true;
  bool has_files = false;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(checkpoint, error)) {
    const std::string name = entry.path().filename();
    // Saves of the first release left no marker, but only a save leaves such a partial file.
    if (is_marker(name) || (name.ends_with(NewFile::kSuffix) && is_checkpoint_file(name))) {
      return CheckpointState::kUnfinished;
    }
    empty = false;
    // A copy under way has such names with something before or after them.
    has_files = has_files || ::fnmatch("*rank-[0-9]*", name.c_str(), 0) == 0 ||
                name.find(kManifestName) != std::string::npos;
  }
  // Another job may have finished it during the listing.
  if (is_finished(checkpoint)) return CheckpointState::kFinished;
  if (has_files || error == std::errc::permission_denied) return CheckpointState::kIncomplete;
  return empty && !error ? CheckpointState::kUnfinished : CheckpointState::kUnrelated;
}

std::vector<Path> find_checkpoints(const Path& folder) {
  std::vector<Path> found = numbered_folders(folder);
  std::erase_if(found, [](const Path& path) { return !is_finished(path); });
  if (!found.empty() || !is_finished(folder)) return found;
  // Beside other things, a manifest.json may well be another program's.
  const Path itself = folder.has_filename() ? folder : folder.parent_path();
  if (checkpoint_number(itself) > 0 || fs::exists(rank_file_path(itself, 0))) {
    found.push_back(itself);
  }
  return found;
}

Path newest_checkpoint(const Path& folder) {
  refuse_dangling_link(folder);
  const std::vector<Path> found = find_checkpoints(folder);
  for (const Path& path : numbered_folders(folder)) {
    if (!found.empty() && checkpoint_number(path) <= checkpoint_number(found.front())) break;
    const CheckpointState state = state_of_checkpoint(path);
    if (state == CheckpointState::kIncomplete) {
      fail(path.string(), " is incomplete: it has no ", kManifestName,
           ". If it is being copied or is not mounted, wait for that; otherwise move it away",
           found.empty() ? "" : concat(", or name ", found.front().string(), " to use that one"));
    }
    if (state == CheckpointState::kUnfinished && !found.empty()) {
      notice(concat(path.string(), " is unfinished (it has no ", kManifestName, "); taking ",
                    found.front().string()));
    }
  }
  if (!found.empty()) return found.front();
  if (!fs::exists(folder)) fail("there is no checkpoint in ", folder.string(), ": no such folder");
  fail("there is no finished checkpoint in ", folder.string(), ": no ", kPrefix, "NUMBER/",
       kManifestName);
}

std::vector<Path> older_checkpoints(const Path& checkpoint) {
  if (checkpoint_number(checkpoint) == 0) return {};
  std::vector<Path> found = numbered_folders(folder_of(checkpoint));
  std::erase_if(found, [&](const Path& path) {
    return checkpoint_number(path) >= checkpoint_number(checkpoint) || !is_finished(path);
  });
  return found;
}

void refuse_dangling_link(const Path& path) {
  for (Path part = path; part.has_relative_path(); part = part.parent_path()) {
    if (!is_dangling(part)) continue;
    fail(part.string(), " is a link to ", fs::read_symlink(part).string(),
         ", which is not there; mount or make that, or remove the link");
  }
}

}  // namespace aliquot
