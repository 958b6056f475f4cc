// One job at a time saves in a folder.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <map>

#include "base/error.h"
#include "base/process_wide.h"
#include "checkpoint/folder.h"

namespace aliquot {
namespace {

/// This process's locks, by device and inode. Its models share them.
struct FolderLocks : ProcessState {
  /// A DataLoader's worker that outlives a killed rank must not lock the restarted job out.
  void in_forked_child() override {
    for (const auto& [place, lock] : std::exchange(held, {})) {
      if (const auto alive = lock.lock()) *alive = {};
    }
  }

  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<Descriptor>> held;
};

}  // namespace

std::shared_ptr<const Descriptor> lock_folder(const Path& folder) {
  auto& locks = process_wide<FolderLocks>();
  const std::lock_guard guard(locks.mutex);
  auto lock =
      std::make_shared<Descriptor>(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat status {};
  if (!*lock || ::fstat(lock->get(), &status) != 0) fail_on_path("read the folder", folder);
  std::erase_if(locks.held, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Descriptor>& held = locks.held[{status.st_dev, status.st_ino}];
  if (auto shared = held.lock()) return shared;
  if (::flock(lock->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another job that is still running saves in ", folder.string(),
         "; give each job its own folder, or end the other");
  }
  held = lock;
  return lock;
}

}  // namespace aliquot
