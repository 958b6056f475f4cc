#include "comm/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include "base/error.h"
#include "base/rank_set.h"
#include "io/file.h"

namespace aliquot {
namespace {

std::string first_obstacle(const AllGather& all_gather, const std::string& own) {
  for (const std::string& obstacle : all_gather(own)) {
    if (!obstacle.empty()) return obstacle;
  }
  return {};
}

/// Asking first spares the machine from being filled up by a reservation that must fail, and the
/// process from SIGXFSZ.
std::string check_space(const std::string& folder, int64_t bytes) {
  struct statvfs system {};
  if (::statvfs(folder.c_str(), &system) != 0) return concat(folder, ": ", system_message());
  uint64_t space = system.f_blocks == 0 ? UINT64_MAX : system.f_bavail * system.f_frsize;
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0)
    space = std::min(space, limit.rlim_cur);
  if (space >= static_cast<uint64_t>(bytes)) return {};
  return concat(format_bytes(bytes), " is needed and ", folder, " allows ",
                format_bytes(static_cast<int64_t>(space)));
}

}  // namespace

SharedMemory::Attempt SharedMemory::create(int rank, int size, int64_t bytes,
                                           const AllGather& all_gather, Seconds timeout,
                                           const std::string& folder) {
  const auto links = link_local_ranks(rank, size, first_ranks(rank == 0 ? size : 1), all_gather);
  if (!links) return {nullptr, "the ranks cannot reach each other on this host"};

  Descriptor file;
  std::string obstacle = check_space(folder, bytes);
  if (rank == 0 && obstacle.empty()) {
    file = open_nameless(folder);
    if (!file || ::ftruncate(file.get(), bytes) != 0) {
      obstacle = concat(folder, ": ", system_message());
    }
  }
  obstacle = first_obstacle(all_gather, obstacle);
  if (!obstacle.empty()) return {nullptr, obstacle};
  file = share_file(*links, rank, std::move(file), timeout);

  const int64_t begin = bytes * rank / size;
  const int64_t length = bytes * (rank + 1) / size - begin;
  int error = EINTR;
  while (error == EINTR) error = length > 0 ? ::posix_fallocate(file.get(), begin, length) : 0;
  void* data = MAP_FAILED;
  if (error == 0) data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  std::shared_ptr<SharedMemory> memory;
  if (data != MAP_FAILED) {
    memory = std::make_shared<SharedMemory>(static_cast<std::byte*>(data), bytes);
  } else {
    if (error == 0) error = errno;
    obstacle =
        concat("reserving ", format_bytes(bytes), " in ", folder, ": ", system_message(error));
  }
  obstacle = first_obstacle(all_gather, obstacle);
  return {obstacle.empty() ? memory : nullptr, obstacle};
}

}  // namespace aliquot
