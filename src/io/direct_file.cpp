#include "io/direct_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include <shared_mutex>

#include "base/process_wide.h"

namespace aliquot {
namespace {

/// fork() waits for these to end. Before Linux 6.5, a direct read that is under way during a fork
/// can land in the child's pages and not the parent's.
struct RunningTransfers : ProcessState {
  void before_fork() override { const std::lock_guard wait(running); }

  /// Each transfer shares it, and takes it only under `mutex`.
  std::shared_mutex running;
};

std::shared_lock<std::shared_mutex> hold_off_fork() {
  auto& transfers = process_wide<RunningTransfers>();
  const std::lock_guard lock(transfers.mutex);
  return std::shared_lock(transfers.running);
}

}  // namespace

DirectFile::DirectFile(const Path& folder, bool direct) {
  make_folder(folder);
  descriptor_ = open_nameless(folder);
  if (!descriptor_) fail_on_path("make a file in", folder);
  if (!direct || ::fcntl(descriptor_.get(), F_SETFL, O_DIRECT) != 0) use_cache();
}

void DirectFile::use_cache() {
  direct_ = false;
  ::fcntl(descriptor_.get(), F_SETFL, 0);
  ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_RANDOM);
}

int64_t DirectFile::free_bytes() const {
  struct statfs system {};
  if (::fstatfs(descriptor_.get(), &system) != 0 || system.f_blocks == 0) return INT64_MAX;
  return static_cast<int64_t>(system.f_bavail * system.f_frsize);
}

bool DirectFile::in_memory() const {
  struct statfs system {};
  return ::fstatfs(descriptor_.get(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

// Asking first keeps a request that must fail from filling the disk, or from raising SIGXFSZ.
int DirectFile::grow(int64_t size) {
  if (size <= size_) return 0;
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<uint64_t>(size) > limit.rlim_cur) {
    return EFBIG;
  }
  if (size - size_ > free_bytes()) return ENOSPC;
  int code =
      TEMP_FAILURE_RETRY(::fallocate(descriptor_.get(), 0, size_, size - size_)) == 0 ? 0 : errno;
  if (code == 0 || code == EOPNOTSUPP) code = ::ftruncate(descriptor_.get(), size) == 0 ? 0 : errno;
  if (code == 0) size_ = size;
  // A request that failed may have taken part of the space.
  if (code != 0 && ::ftruncate(descriptor_.get(), size_) != 0) return errno;
  return code;
}

int DirectFile::transfer(bool writing, Range blocks, std::byte* memory) {
  const auto no_fork = hold_off_fork();
  const int file = descriptor_.get();
  const bool direct = direct_;
  int code = transfer_all(descriptor_, writing, blocks, memory);
  if (code == EINVAL && direct) {
    use_cache();  // Some file systems take the flag and refuse the call.
    code = transfer_all(descriptor_, writing, blocks, memory);
  }
  if (code != 0) return code == ENODATA ? EIO : code;
  if (direct_) return 0;
  if (writing && ::fdatasync(file) != 0) return errno;
  // All of the file, as the cache keeps a large page that is only partly in a range.
  ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
  return 0;
}

}  // namespace aliquot
