// Which ranks share a host, and through which of them data crosses to another.
#pragma once

#include <string>
#include <vector>

namespace aliquot {

/// An id that is equal for processes that can reach each other's local sockets: those of one boot,
/// network namespace and user. ALIQUOT_HOST overrides it.
std::string host_name();

/// The hosts of one process group's ranks, numbered in the order of their first ranks.
class Hosts {
 public:
  /// `names` has each rank's `host_name`.
  explicit Hosts(const std::vector<std::string>& names);

  /// The hosts of some of these ranks, which it numbers from 0 in that order.
  Hosts among(const std::vector<int>& ranks) const;

  int count() const { return static_cast<int>(members_.size()); }
  int ranks() const { return static_cast<int>(hosts_.size()); }
  int of(int rank) const { return hosts_[rank]; }
  bool together(int rank, int other) const { return of(rank) == of(other); }
  /// The ranks on `host`, in order.
  const std::vector<int>& members(int host) const { return members_[host]; }
  const std::vector<int>& local_ranks(int rank) const { return members(of(rank)); }
  /// The most ranks on any one host.
  int largest() const;

  /// In a hierarchical collective, the rank of `host` that exchanges data with `owner`, which is on
  /// another host. A host's ranks take the owners in turn.
  int proxy(int host, int owner) const;
  /// The ranks that `rank` is the proxy for, in order.
  std::vector<int> proxied_by(int rank) const;

 private:
  std::vector<int> hosts_;
  std::vector<std::vector<int>> members_;
};

}  // namespace aliquot
