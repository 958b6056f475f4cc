#include "checkpoint/folder.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <iomanip>

#include "base/error.h"
#include "checkpoint/rank_file.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "save-";

Path checkpoint_path(const Path& folder, int64_t number) {
  return folder / concat(kPrefix, std::setfill('0'), std::setw(6), number);
}

/// 0 unless it is named as a checkpoint is.
int64_t number_of(const Path& path) {
  const std::string name = path.filename();
  if (!name.starts_with(kPrefix) || name.size() > kPrefix.size() + 15) return 0;
  const int64_t number = std::atoll(name.c_str() + kPrefix.size());
  return number > 0 && checkpoint_path("", number) == name ? number : 0;
}

/// Newest first, finished or not.
std::vector<Path> numbered_folders(const Path& folder) {
  std::vector<Path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (number_of(entry.path()) > 0) found.push_back(entry.path());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail("cannot read the folder ", folder.string(), ": ", error.message());
  }
  std::sort(found.begin(), found.end(),
            [](const Path& a, const Path& b) { return number_of(a) > number_of(b); });
  return found;
}

/// In doubt it is: then nothing is cleared, and a reader reports the cause.
bool is_finished(const Path& checkpoint) {
  std::error_code error;
  return fs::symlink_status(checkpoint / kManifestName, error).type() != fs::file_type::not_found;
}

bool is_our_name(std::string name) {
  const size_t partial = 1 + kHexDigits + NewFile::kSuffix.size();
  if (name.ends_with(NewFile::kSuffix) && name.size() > partial) name.resize(name.size() - partial);
  return name == kManifestName ||
         ::fnmatch("rank-[0-9][0-9][0-9][0-9][0-9].safetensors", name.c_str(), 0) == 0;
}

Descriptor open_folder(const Path& path) {
  return Descriptor(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

/// Leaves files of other names, and then the folder too.
void remove_checkpoint(const Path& checkpoint) {
  std::error_code error;
  if (fs::remove(checkpoint / kManifestName, error)) sync_folder(checkpoint);
  if (error) fail("cannot remove ", checkpoint.string(), ": ", error.message());
  for (const auto& entry : fs::directory_iterator(checkpoint, error)) {
    if (is_our_name(entry.path().filename())) ::unlink(entry.path().c_str());
  }
  ::rmdir(checkpoint.c_str());
}

void clear_debris(const Path& folder) {
  for (const Path& checkpoint : numbered_folders(folder)) {
    const Descriptor lock = open_folder(checkpoint);
    // A file system without locks gives another error.
    if (!lock || (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)) continue;
    if (!is_finished(checkpoint)) remove_checkpoint(checkpoint);
  }
}

std::map<std::string, Shape> parameter_shapes(const Manifest& manifest) {
  std::map<std::string, Shape> shapes;
  for (const Manifest::Entry& entry : manifest.model) {
    if (entry.parameter) shapes[entry.key()] = manifest.tensors.at(entry.key()).shape;
  }
  return shapes;
}

/// Only checkpoints of the same model count.
void prune(const Path& newest, const Manifest& manifest, int64_t keep) {
  const auto shapes = parameter_shapes(manifest);
  for (const Path& checkpoint : older_checkpoints(newest)) {
    try {
      if (parameter_shapes(read_manifest(checkpoint)) != shapes) continue;
    } catch (const Error&) {
      continue;  // Not known to be ours.
    }
    if (!fs::is_symlink(checkpoint) && --keep <= 0) remove_checkpoint(checkpoint);
  }
}

}  // namespace

std::vector<Path> find_checkpoints(const Path& folder) {
  std::vector<Path> found = numbered_folders(folder);
  std::erase_if(found, [](const Path& path) { return !is_finished(path); });
  if (!found.empty() || !is_finished(folder)) return found;
  // Beside other things, a manifest.json may well be another program's.
  const Path itself = folder.has_filename() ? folder : folder.parent_path();
  if (number_of(itself) > 0 || fs::exists(rank_file_path(itself, 0))) found.push_back(itself);
  return found;
}

Path newest_checkpoint(const Path& folder) {
  const std::vector<Path> found = find_checkpoints(folder);
  if (!found.empty()) {
    const std::vector<Path> all = numbered_folders(folder);
    if (!all.empty() && number_of(all.front()) > number_of(found.front())) {
      notice(concat(all.front().string(), " is unfinished (it has no ", kManifestName, "); taking ",
                    found.front().string()));
    }
    return found.front();
  }
  if (!fs::exists(folder)) fail("there is no checkpoint in ", folder.string(), ": no such folder");
  fail("there is no finished checkpoint in ", folder.string(), ": no ", kPrefix, "NUMBER/",
       kManifestName);
}

std::vector<Path> older_checkpoints(const Path& checkpoint) {
  if (number_of(checkpoint) == 0) return {};
  std::vector<Path> found = numbered_folders(folder_of(checkpoint));
  std::erase_if(found, [&](const Path& path) {
    return number_of(path) >= number_of(checkpoint) || !is_finished(path);
  });
  return found;
}

Claim Claim::start(const Path& folder) {
  make_folder(folder);
  clear_debris(folder);
  const std::vector<Path> taken = numbered_folders(folder);
  for (int64_t number = taken.empty() ? 1 : number_of(taken.front()) + 1;; ++number) {
    const Path path = checkpoint_path(folder, number);
    if (::mkdir(path.c_str(), 0777) == 0) {
      Claim claim(path);
      sync_folder(folder);
      return claim;
    }
    const int code = errno;
    if (code != EEXIST) fail("cannot make the folder ", path.string(), ": ", system_message(code));
  }
}

Claim::Claim(Path checkpoint) : path_(std::move(checkpoint)), lock_(open_folder(path_)) {
  if (!lock_ || is_finished(path_)) {
    fail(path_.string(),
         " is not the folder that rank 0 has just made; all ranks must save to the same folder, on "
         "a file system that they share");
  }
  ::flock(lock_.get(), LOCK_SH | LOCK_NB);
}

Claim::~Claim() {
  // Closing would not be enough once a DataLoader has forked.
  if (lock_ && process_ == ::getpid()) ::flock(lock_.get(), LOCK_UN);
}

bool Claim::has_all_files(int ranks) const {
  for (int rank = 0; rank < ranks; ++rank) {
    if (::access(rank_file_path(path_, rank).c_str(), F_OK) != 0) return false;
  }
  return true;
}

void Claim::finish(Manifest manifest, std::optional<int64_t> keep) const {
  if (is_finished(path_)) return;
  for (int rank = 0; rank < std::ssize(manifest.files); ++rank) {
    manifest.files[rank] = measure_rank_file(path_, rank, manifest.id);
  }
  const std::string text = format_manifest(manifest);
  // One that is past a reader's limits must not pass for finished, and cost the older ones.
  parse_manifest(text, path_ / kManifestName);
  write_file(path_ / kManifestName, text);
  try {
    if (keep) prune(path_, manifest, *keep);
  } catch (const std::exception& error) {
    notice(concat(path_.string(), " is saved, but older checkpoints remain: ", error.what()));
  }
}

void Claim::abandon() const {
  if (!is_finished(path_)) remove_checkpoint(path_);
}

}  // namespace aliquot
