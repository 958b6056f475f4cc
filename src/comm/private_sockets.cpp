#include "comm/private_sockets.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/process_wide.h"

namespace aliquot {
namespace {

/// Descriptors by the inode of their socket, since a descriptor's number is reused once it closes.
using SocketsByInode = std::map<ino_t, int>;

/// Zero unless it is a socket.
ino_t socket_inode(int fd) {
  struct stat status {};
  return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

struct PrivateSockets : ProcessState {
  PrivateSockets() {
    if (!nothing) fail("could not open /dev/null: ", system_message());
  }
  void in_forked_child() override {
    for (const auto& [inode, fd] : sockets) {
      if (socket_inode(fd) == inode) ::dup3(nothing.get(), fd, O_CLOEXEC);
    }
  }

  SocketsByInode sockets;
  /// Takes a socket's place in a child, whose copy of the owner may yet close that number.
  Descriptor nothing{::open("/dev/null", O_RDWR | O_CLOEXEC)};
};

SocketsByInode tcp_connections() {
  SocketsByInode found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename().string());
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    if (::getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        (peer.ss_family == AF_INET || peer.ss_family == AF_INET6)) {
      found[socket_inode(fd)] = fd;
    }
  }
  return found;
}

}  // namespace

void keep_from_children(int socket) {
  auto& all = process_wide<PrivateSockets>();
  const ino_t inode = socket_inode(socket);
  if (inode == 0) return;
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  const std::lock_guard lock(all.mutex);
  all.sockets[inode] = socket;
}

void keep_connections_from_children(const std::function<void()>& connect) {
  const SocketsByInode before = tcp_connections();
  connect();
  for (const auto& [inode, fd] : tcp_connections()) {
    if (!before.contains(inode)) keep_from_children(fd);
  }
}

}  // namespace aliquot
