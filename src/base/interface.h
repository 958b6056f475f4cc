// Gloo listens on the address that the host's name resolves to. Many systems make that a loopback
// one, which other hosts cannot reach.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace aliquot {

/// Collective: gives every rank's text, by rank.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

/// An id of this boot and network namespace: equal for processes that share a loopback interface.
std::string network_name();

/// Collective. If the ranks are on several hosts and Gloo would listen on loopback here, this sets
/// GLOO_SOCKET_IFNAME, for the user's later groups too, to the interface that leads to `store_host`
/// (which may be empty) or else to another rank. It throws if it knows of none.
void choose_gloo_interface(const std::string& store_host, const AllGather& all_gather);

}  // namespace aliquot
