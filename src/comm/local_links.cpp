#include "comm/local_links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "base/error.h"

namespace aliquot {
namespace {

struct Address {
  sockaddr_un name{.sun_family = AF_UNIX, .sun_path = {}};

  // A leading zero byte puts the name in the abstract namespace.
  explicit Address(const std::string& text) {
    text.copy(name.sun_path + 1, sizeof(name.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
};

Descriptor new_socket() {
  return Descriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

bool same_user(const Descriptor& link) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(link.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

bool all_agree(const AllGather& all_gather, bool yes) {
  return std::ranges::count(all_gather(yes ? "yes" : "no"), "no") == 0;
}

/// Every rank has connected and said who it is by now, so nothing here has to wait.
void accept_ranks(const Descriptor& listener, int own, LocalLinks& links) {
  while (
      Descriptor link{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    int rank = 0;
    if (same_user(link) && ::recv(link.get(), &rank, sizeof(rank), 0) == sizeof(rank) &&
        rank > own && rank < std::ssize(links)) {
      links[rank] = std::move(link);
    }
  }
}

/// A one-byte message that can carry one descriptor.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};

  Envelope() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
};

}  // namespace

std::optional<LocalLinks> link_local_ranks(int rank, int size, const std::vector<int>& peers,
                                           const AllGather& all_gather) {
  const Descriptor listener = new_socket();
  std::random_device random;
  const std::string name = concat("aliquot-", std::hex, random(), random(), random(), random());
  bool ready = listener && ::bind(listener.get(), Address(name).get(), sizeof(sockaddr_un)) == 0 &&
               ::listen(listener.get(), SOMAXCONN) == 0;
  const std::vector<std::string> names = all_gather(name);
  LocalLinks links(size);
  for (const int peer : peers) {
    if (peer >= rank) continue;
    const Descriptor& link = links[peer] = new_socket();
    ready = ready && ::connect(link.get(), Address(names[peer]).get(), sizeof(sockaddr_un)) == 0 &&
            same_user(link) &&
            ::send(link.get(), &rank, sizeof(rank), MSG_NOSIGNAL) == sizeof(rank);
  }
  if (!all_agree(all_gather, ready)) return std::nullopt;
  accept_ranks(listener, rank, links);
  ready = std::ranges::all_of(peers, [&](int peer) { return peer == rank || links[peer]; });
  if (!all_agree(all_gather, ready)) return std::nullopt;
  return links;
}

Descriptor share_file(const LocalLinks& links, int rank, Descriptor file, Seconds timeout) {
  Envelope envelope;
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  int fd = file.get();
  if (rank == 0) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(fd));
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    for (size_t peer = 1; peer < links.size(); ++peer) {
      if (::sendmsg(links[peer].get(), &envelope.header, MSG_NOSIGNAL) != 1) {
        fail("could not hand shared memory to rank ", peer, ": ", system_message());
      }
    }
    return file;
  }
  pollfd readable{links[0].get(), POLLIN, 0};
  const int milliseconds = static_cast<int>(std::min(timeout.count() * 1e3, 1e9));
  while (::poll(&readable, 1, milliseconds) < 0 && errno == EINTR) {
  }
  if (::recvmsg(links[0].get(), &envelope.header, MSG_CMSG_CLOEXEC) != 1 ||
      envelope.header.msg_controllen < CMSG_LEN(sizeof(fd))) {
    fail("rank 0 did not hand its shared memory to rank ", rank);
  }
  std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
  return Descriptor(fd);
}

}  // namespace aliquot
