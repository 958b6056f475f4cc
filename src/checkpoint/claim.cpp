#include "checkpoint/claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <ctime>
#include <fstream>

#include "base/error.h"
#include "checkpoint/rank_file.h"

namespace aliquot {
namespace {

/// Another host's save counts as dead once none of its files has changed for this long.
constexpr int64_t kSecondsUntilDead = 3600;

/// Processes with one boot id share a kernel, and so see each other's locks on any file system.
std::string own_marker() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return concat(kSavingMarker, boot_id.empty() ? random_name() : boot_id);
}

Descriptor open_checkpoint_folder(const Path& path) {
  return Descriptor(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

std::vector<std::string> file_names(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename());
  }
  return names;
}

void remove_markers(const Path& checkpoint) {
  for (const std::string& name : file_names(checkpoint)) {
    if (is_marker(name)) ::unlink((checkpoint / name).c_str());
  }
}

/// For an unfinished checkpoint that nobody has locked here. On NFS, and on Lustre unless it is
/// mounted with `flock`, that says nothing of other hosts.
bool is_dead(const Path& checkpoint, bool locks_work) {
  bool elsewhere = false;
  std::time_t changed = 0;
  for (const std::string& name : file_names(checkpoint)) {
    elsewhere |= name.starts_with(kSavingMarker) && (!locks_work || name != own_marker());
    // A copy keeps the modification time, and not this one.
    struct stat status {};
    if (::lstat((checkpoint / name).c_str(), &status) == 0) {
      changed = std::max(changed, status.st_ctime);
    }
  }
  return !elsewhere || std::time(nullptr) - changed > kSecondsUntilDead;
}

void clear_debris(const Path& folder) {
  bool newest = true;
  for (const Path& checkpoint : numbered_folders(folder)) {
    if (is_finished(checkpoint)) {
      // Its job may have been killed straight after writing the manifest.
      if (std::exchange(newest, false)) remove_markers(checkpoint);
      continue;
    }
    const Descriptor lock = open_checkpoint_folder(checkpoint);
    if (!lock) continue;
    const bool locked = ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0;
    // A file system without locks gives another error.
    if (!locked && errno == EWOULDBLOCK) continue;
    if (state_of_checkpoint(checkpoint) == CheckpointState::kUnfinished &&
        is_dead(checkpoint, locked)) {
      remove_checkpoint(checkpoint);
    }
  }
}

}  // namespace

void remove_checkpoint(const Path& checkpoint) {
  if (::rename((checkpoint / kManifestName).c_str(), (checkpoint / kRemovingMarker).c_str()) == 0) {
    sync_folder(checkpoint);
  } else if (errno != ENOENT) {
    fail_on_path("remove", checkpoint);
  }
  for (const std::string& name : file_names(checkpoint)) {
    if (is_checkpoint_file(name)) ::unlink((checkpoint / name).c_str());
  }
  remove_markers(checkpoint);
  ::rmdir(checkpoint.c_str());
}

Claim Claim::start(const Path& folder) {
  make_folder(folder);
  clear_debris(folder);
  const std::vector<Path> taken = numbered_folders(folder);
  for (int64_t number = taken.empty() ? 1 : checkpoint_number(taken.front()) + 1;; ++number) {
    const Path path = checkpoint_path(folder, number);
    if (::mkdir(path.c_str(), 0777) != 0) {
      if (errno == EEXIST) continue;
      fail_on_path("make the folder", path);
    }
    Claim claim(path);
    const Path marker = path / own_marker();
    if (!Descriptor(::open(marker.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666))) {
      const int code = errno;
      claim.abandon();
      fail_on_path("write to", path, code);
    }
    sync_folder(path);
    sync_folder(folder);
    return claim;
  }
}

Claim::Claim(Path checkpoint) : path_(std::move(checkpoint)), lock_(open_checkpoint_folder(path_)) {
  if (!lock_ || state_of_checkpoint(path_) != CheckpointState::kUnfinished) {
    fail(path_.string(),
         " is not the folder that rank 0 has just made; all ranks must save to the same folder, on "
         "a file system that they share");
  }
  ::flock(lock_.get(), LOCK_SH | LOCK_NB);
}

Claim::~Claim() {
  // Closing would not be enough once a DataLoader has forked.
  if (lock_ && !home_.forked()) ::flock(lock_.get(), LOCK_UN);
}

bool Claim::has_all_files(int ranks) const {
  for (int rank = 0; rank < ranks; ++rank) {
    if (::access(rank_file_path(path_, rank).c_str(), F_OK) != 0) return false;
  }
  return true;
}

bool Claim::finish(Manifest manifest) const {
  if (is_finished(path_)) return false;
  for (int rank = 0; rank < std::ssize(manifest.files); ++rank) {
    manifest.files[rank] = measure_rank_file(path_, rank, manifest.id);
  }
  const std::string text = format_manifest(manifest);
  // One that is past a reader's limits must not pass for finished, and cost the older ones.
  parse_manifest(text, path_ / kManifestName);
  write_file(path_ / kManifestName, text);
  remove_markers(path_);
  return true;
}

void Claim::abandon() const {
  if (!is_finished(path_)) remove_checkpoint(path_);
}

}  // namespace aliquot
