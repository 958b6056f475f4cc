// Which ranks share a host, and through which of them data crosses to another.
#pragma once

#include <string>
#include <vector>

namespace aliquot {

/// The same for processes that can reach each other's local sockets: those of one boot, network
/// namespace and user. ALIQUOT_HOST overrides it.
std::string host_name();

/// Of one group's ranks. Hosts are numbered in the order of their first ranks.
class Hosts {
 public:
  /// By rank.
  explicit Hosts(const std::vector<std::string>& names);

  int count() const { return static_cast<int>(members_.size()); }
  int ranks() const { return static_cast<int>(hosts_.size()); }
  int of(int rank) const { return hosts_[rank]; }
  bool together(int rank, int other) const { return of(rank) == of(other); }
  /// In order.
  const std::vector<int>& members(int host) const { return members_[host]; }
  const std::vector<int>& mates(int rank) const { return members(of(rank)); }
  /// The most ranks on one.
  int largest() const;

  /// The rank of `host` that deals with `owner`, who is on another. Its ranks take them in turn.
  int relay(int host, int owner) const;
  /// The ranks that `rank` is the relay for, in order.
  std::vector<int> relayed_by(int rank) const;

 private:
  std::vector<int> hosts_;
  std::vector<std::vector<int>> members_;
};

}  // namespace aliquot
