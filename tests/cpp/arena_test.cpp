#include "memory/arena.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <span>

namespace aliquot {
namespace {

TEST(Arena, BlocksNeverOverlapAndAllJoinAgain) {
  Arena arena(16 * kMiB);
  std::mt19937 random(1);
  std::vector<std::span<char>> blocks;
  const auto give_back = [&](size_t index) {
    const std::span<char> block = blocks[index];
    EXPECT_EQ(std::ranges::count(block, block.front()), std::ssize(block));
    EXPECT_NE(block.front(), 0);
    arena.give_back(block.data());
    blocks.erase(blocks.begin() + static_cast<int64_t>(index));
  };
  for (int turn = 0; turn < 300; ++turn) {
    const auto size = static_cast<int64_t>(1 + random() % (turn % 50 == 0 ? 3 * kMiB : 20 * kKiB));
    auto* data = static_cast<char*>(arena.take(size));
    ASSERT_TRUE(arena.owns(data));
    ASSERT_EQ(reinterpret_cast<uintptr_t>(data) % 64, 0U);
    std::memset(data, 1 + turn % 100, size);
    blocks.emplace_back(data, size);
    if (blocks.size() > 20) give_back(random() % blocks.size());
    if (turn % 7 == 0) arena.age(0);
  }
  while (!blocks.empty()) give_back(0);
  EXPECT_EQ(arena.take(16 * kMiB + 1), nullptr);
  EXPECT_NE(arena.take(16 * kMiB), nullptr);
  EXPECT_EQ(arena.take(1), nullptr);
}

TEST(Arena, KeepsAPageUntilItHasLainIdle) {
  Arena arena(4 * kMiB);
  // A page that was handed back reads as zeros.
  const auto survives = [&](int rounds) {
    auto* data = static_cast<char*>(arena.take(kMiB));
    *data = 1;
    arena.give_back(data);
    for (int round = 0; round < rounds; ++round) arena.age(3);
    return *data == 1;
  };
  for (int step = 0; step < 5; ++step) EXPECT_TRUE(survives(1));
  EXPECT_TRUE(survives(3));
  EXPECT_FALSE(survives(4));
}

TEST(Arena, WithNoCapacityGivesAndOwnsNothing) {
  Arena arena(0);
  EXPECT_EQ(arena.take(1), nullptr);
  EXPECT_FALSE(arena.owns(&arena));
  EXPECT_FALSE(arena.owns(nullptr));
}

}  // namespace
}  // namespace aliquot
