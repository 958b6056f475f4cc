#include "base/hosts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/grid.h"

namespace aliquot {
namespace {

/// A letter for each rank.
Hosts lettered(const std::string& letters) {
  std::vector<std::string> names;
  names.reserve(letters.size());
  for (const char letter : letters) names.emplace_back(1, letter);
  return Hosts(names);
}

Hosts random_hosts(std::mt19937& random, int ranks) {
  std::string letters(ranks, 'a');
  const unsigned count = 1 + random() % 4;
  for (char& letter : letters) letter = static_cast<char>('a' + random() % count);
  return lettered(letters);
}

TEST(Hosts, AHostsRanksRelayTheOthersInEvenShares) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    const Hosts hosts = random_hosts(random, 1 + trial % 13);
    for (int host = 0; host < hosts.count(); ++host) {
      const std::vector<int>& members = hosts.members(host);
      const size_t others = hosts.ranks() - members.size();
      std::multiset<int> relayed;
      for (const int rank : members) {
        const std::vector<int> owners = hosts.proxied_by(rank);
        EXPECT_LE(owners.size(), (others + members.size() - 1) / members.size());
        relayed.insert(owners.begin(), owners.end());
      }
      for (int rank = 0; rank < hosts.ranks(); ++rank) {
        EXPECT_EQ(relayed.count(rank), hosts.of(rank) == host ? 0 : 1);
      }
    }
  }
}

TEST(Grid, OrderByHostKeepsAsManyTensorGroupsOnOneHostAsCanBe) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    Grid grid{1 + trial % 3, {1, 1 + trial % 2}, 1 + trial % 4};
    const Hosts hosts = random_hosts(random, grid.size());
    grid.order_by_host(hosts);
    EXPECT_EQ(grid.rank({}), 0);
    size_t possible = 0;
    for (int host = 0; host < hosts.count(); ++host) {
      possible += hosts.members(host).size() / grid.tensor * grid.tensor;
    }
    size_t together = 0;
    for (int rank = 0; rank < grid.size(); ++rank) {
      EXPECT_EQ(grid.rank(grid.place(rank)), rank);
      const std::vector<int> group = grid.tensor_group(rank);
      EXPECT_TRUE(std::ranges::is_sorted(group));
      together += std::ranges::all_of(group, [&](int mate) { return hosts.together(rank, mate); });
    }
    EXPECT_EQ(together, possible);
  }
}

TEST(Grid, APipelineCrossesHostsAndItsDataGroupsDoNot) {
  Grid grid{2, {1, 1}};
  grid.order_by_host(lettered("abab"));
  EXPECT_EQ(grid.data_group(0), (std::vector{0, 2}));
  EXPECT_EQ(grid.data_group(3), (std::vector{1, 3}));
  grid.divide_by(lettered("abab"));
  EXPECT_TRUE(grid.shard_groups.empty());
}

TEST(Grid, ShardGroupsDivideEachPipelineRankAndKeepTensorGroupsWhole) {
  Grid flat{5};
  flat.divide_by(lettered("abcab"));
  EXPECT_EQ(flat.data_group(4), (std::vector{1, 4}));
  EXPECT_EQ(flat.leaders(0, 0), (std::vector{0, 1, 2}));

  Grid grid{4, {1, 1}, 2};
  grid.divide_by(2);
  EXPECT_EQ(grid.data_group(13), (std::vector{13, 15}));
  EXPECT_EQ(grid.leaders(1, 1), (std::vector{9, 13}));
}

}  // namespace
}  // namespace aliquot
