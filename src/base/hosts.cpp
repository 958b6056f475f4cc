#include "base/hosts.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/interface.h"
#include "base/launch.h"
#include "base/transformed.h"

namespace aliquot {

std::string host_name() {
  return process_environment("ALIQUOT_HOST").value_or(concat(network_name(), " ", ::geteuid()));
}

Hosts::Hosts(const std::vector<std::string>& names) {
  std::map<std::string, int> numbers;
  for (const std::string& name : names) {
    const auto [entry, fresh] = numbers.try_emplace(name, count());
    if (fresh) members_.emplace_back();
    members_[entry->second].push_back(ranks());
    hosts_.push_back(entry->second);
  }
}

int Hosts::largest() const {
  return static_cast<int>(std::ranges::max(members_, {}, &std::vector<int>::size).size());
}

int Hosts::proxy(int host, int owner) const {
  const std::vector<int>& here = members(host);
  const auto place_among_others = owner - (std::ranges::lower_bound(here, owner) - here.begin());
  return here[place_among_others % std::ssize(here)];
}

std::vector<int> Hosts::proxied_by(int rank) const {
  std::vector<int> owners;
  for (int owner = 0; owner < ranks(); ++owner) {
    if (!together(rank, owner) && proxy(of(rank), owner) == rank) owners.push_back(owner);
  }
  return owners;
}

Hosts Hosts::among(const std::vector<int>& ranks) const {
  return Hosts(transformed(ranks, [&](int rank) { return std::to_string(of(rank)); }));
}

}  // namespace aliquot
