#include <gtest/gtest.h>

#include <array>
#include <bit>

#include "base/codec.h"
#include "simulated_job.h"

namespace aliquot {
namespace {

using Script = SimulatedJob::Program;

TEST(RankSet, AgreesWithASetOfNumbers) {
  std::mt19937 random(0);
  const auto from_bits = [](uint32_t bits) {
    RankSet set;
    for (int i = 0; i < 32; ++i) {
      if (const int rank = i * 7 % 32; (bits >> rank & 1) != 0) set |= RankSet::of(rank);
    }
    return set;
  };
  for (int trial = 0; trial < 500; ++trial) {
    const auto a = static_cast<uint32_t>(random());
    const auto b = static_cast<uint32_t>(random() >> trial % 32);
    EXPECT_EQ(from_bits(a) |= from_bits(b), from_bits(a | b));
    EXPECT_EQ(from_bits(a) & from_bits(b), from_bits(a & b));
    EXPECT_EQ(from_bits(a) - from_bits(b), from_bits(a & ~b));
    EXPECT_EQ(from_bits(b).size(), std::popcount(b));
    EXPECT_EQ(from_bits(a).contains(trial % 32), (a >> trial % 32 & 1) != 0);
  }
  EXPECT_EQ(encode(from_bits(~0U)), encode(RankSet::all(32)));
}

TEST(RankTree, LinksEveryRankToTheRootInLogarithmicallyManySteps) {
  for (const int size : {1, 2, 3, 4, 7, 12, 100}) {
    for (int rank = 0; rank < size; ++rank) {
      unsigned depth = 0;
      for (RankTree tree(rank, size); tree.rank() > 0; ++depth) {
        const Range below = tree.subtree;
        tree = RankTree(tree.parent, size);
        EXPECT_EQ(std::ranges::count(tree.children, below), 1);
        EXPECT_LE(tree.children.size(), 2);
      }
      EXPECT_LT(depth, std::bit_width(static_cast<unsigned>(size)));
    }
  }
}

/// Three steps that the ranks share, of which some ranks leave out parts, or add their own.
std::vector<Script> diverging_scripts(int size, unsigned seed) {
  using enum RequestKind;
  constexpr std::array kNeverInConflict{
      kWork,          kFence, kYieldingSyncPoint, kUserSubgroupCollective, kOptionalSyncPoint,
      kUserCollective};
  std::mt19937 random(seed);
  std::vector<Script> scripts(size);
  for (int step = 0; step < 3; ++step) {
    const bool diverges = random() % 2 == 0;
    for (auto i = random() % 20; i > 0; --i) {
      const bool reads = random() % 3 == 0;
      const RequestKind kind = kNeverInConflict[random() % kNeverInConflict.size()];
      for (Script& script : scripts) {
        if (diverges && random() % 8 == 0) continue;
        script.push_back({{reads ? kWork : kind, 1, "", concat(i)}, reads});
      }
    }
    for (Script& script : scripts) {
      const double term =
          std::ldexp(static_cast<double>(random()), static_cast<int>(random() % 60));
      script.push_back({{kSyncPoint, 1, "step", "", {}, {term}}});
    }
  }
  return scripts;
}

TEST(Negotiator, AllRanksGetOneOrderAndSumsThatDoNotDependOnTiming) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    const int size = 1 + static_cast<int>(seed) % 9;
    const std::vector<Script> scripts = diverging_scripts(size, seed);
    std::set<std::string> outcomes;
    for (unsigned timing = 0; timing < 4; ++timing) {
      SimulatedJob job(size, timing);
      std::vector<std::string> transcripts(size);
      std::string rounds;
      job.on_response = [&](int rank, const Response& response) {
        transcripts[rank] += encode(response);
        // Reads change nothing, and yielding sync points that are dropped may go in any order.
        const bool dropped = response.requests.front().kind == RequestKind::kYieldingSyncPoint &&
                             count_ranks(response.requests) == 1;
        if (rank == 0 && response.type != Response::Type::kUnordered && !dropped)
          rounds += encode(response);
      };
      ASSERT_TRUE(job.run([&](int rank) -> auto& { return scripts[rank]; })) << seed;
      EXPECT_EQ(std::ranges::count(transcripts, transcripts.front()), size) << seed;
      outcomes.insert(rounds);
    }
    EXPECT_EQ(outcomes.size(), 1) << seed;
  }
}

TEST(Negotiator, RanksThatHaveDifferedAgreeAgainAfterASyncPoint) {
  const Script usual{{{RequestKind::kWork, 1, "reduce"}}, {{RequestKind::kSyncPoint, 1, "step"}}};
  const Script shorter{usual.back()};
  SimulatedJob job(64, 0);
  ASSERT_TRUE(job.run([&](int rank) -> auto& { return rank == 40 ? shorter : usual; }));
  job.loads.assign(64, {});
  ASSERT_TRUE(job.run([&](int) -> auto& { return usual; }));
  EXPECT_EQ(job.loads[0].messages, 4 * std::ssize(usual));
}

TEST(Negotiator, AServiceIsDroppedOnlyOnceAllHaveRetiredIt) {
  const Script none;
  SimulatedJob job(5, 0);
  int drops = 0;
  job.on_response = [&](int, const Response& response) {
    drops += response.type == Response::Type::kDrop && response.requests.front().service == 4;
  };
  for (const int rank : {3, 0, 4, 1, 2}) {
    EXPECT_EQ(drops, 0);
    job.negotiators[rank].retire(4);
    job.run([&](int) -> auto& { return none; });
  }
  EXPECT_EQ(drops, 5);
}

TEST(Negotiator, EveryRankLearnsWhoFailedOrIsMissing) {
  const Script step{{{RequestKind::kSyncPoint, 1, "step"}}};
  const Script none;
  for (const int culprit : {0, 1, 17, 32}) {
    SimulatedJob job(33, culprit);
    EXPECT_FALSE(job.run([&](int rank) -> auto& { return rank == culprit ? none : step; }));
    job.negotiators[20].inquire();
    job.run([&](int) -> auto& { return none; });
    EXPECT_EQ(job.negotiators[20].suspects(), concat("rank ", culprit, " had not arrived"));
    job.negotiators[culprit].fail("it broke");
    job.run([&](int) -> auto& { return none; });
    for (const Negotiator& each : job.negotiators) EXPECT_EQ(each.failure(), "it broke");
  }
}

}  // namespace
}  // namespace aliquot
