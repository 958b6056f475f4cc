#include "base/interface.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>

#include "base/codec.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/launch.h"

namespace aliquot {
namespace {

constexpr const char* kVariable = "GLOO_SOCKET_IFNAME";

/// What a rank tells the others.
struct Presence {
  /// Its `network_name`.
  std::string network;
  /// Where other hosts can reach it. The store's own host may not know.
  std::string address;

  auto fields() { return std::tie(network, address); }
};

/// Empty for what is no IP address.
std::string numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

/// The address that a socket has once `attach` has taken one of `host`'s, unless it is a loopback
/// one. Neither bind nor connect makes a datagram socket send anything.
std::string own_address(const std::string& host, int (*attach)(int, const sockaddr*, socklen_t)) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (host.empty() || ::getaddrinfo(host.c_str(), "0", &hints, &found) != 0) return "";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const Descriptor socket(::socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    if (attach(socket.get(), each->ai_addr, each->ai_addrlen) == 0 &&
        ::getsockname(socket.get(), own, &size) == 0) {
      const std::string text = numeric(own);
      return text.starts_with("127.") || text == "::1" ? "" : text;
    }
  }
  return "";
}

std::optional<std::string> interface_with(const std::string& address) {
  ifaddrs* found = nullptr;
  if (address.empty() || ::getifaddrs(&found) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(found, ::freeifaddrs);
  for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && numeric(each->ifa_addr) == address) return each->ifa_name;
  }
  return std::nullopt;
}

std::string machine_name() {
  std::array<char, NI_MAXHOST> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::string network_name() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return (boot.empty() ? machine_name() : boot) +
         std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored).string();
}

void choose_gloo_interface(const std::string& store_host, const AllGather& all_gather) {
  const bool chosen = process_environment(kVariable).has_value();
  const std::string named = chosen ? "" : own_address(machine_name(), ::bind);
  const Presence own{network_name(), named.empty() ? own_address(store_host, ::connect) : named};
  std::vector<std::string> elsewhere;
  for (const std::string& text : all_gather(encode(own))) {
    const auto other = decode<Presence>(text);
    if (other.network != own.network) elsewhere.push_back(other.address);
  }
  if (chosen || !named.empty() || elsewhere.empty()) return;

  std::optional<std::string> name = interface_with(own.address);
  for (const std::string& address : elsewhere) {
    if (!name) name = interface_with(own_address(address, ::connect));
  }
  if (!name) {
    fail("the job has several hosts, but the name of this one, \"", machine_name(),
         "\", leads to no address that the others can reach; set ", kVariable,
         " to the interface that links them");
  }
  ::setenv(kVariable, name->c_str(), 1);
}

}  // namespace aliquot
