#include "solver/planner.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>

#include "solver/follower.h"

namespace aliquot {
namespace {

constexpr double kBytesPerSecond = 100;

int64_t draw_number(std::mt19937& random, int64_t least, int64_t most) {
  return std::uniform_int_distribution<int64_t>(least, most)(random);
}

/// Operator i makes value i + 1 from value i and saves that input. With `skips`, some also read an
/// earlier value.
Trace layers(const std::vector<int64_t>& sizes, const std::vector<double>& seconds,
             const std::vector<int>& skips = {}) {
  Trace trace;
  trace.values.push_back({0});
  const int count = static_cast<int>(sizes.size());
  for (int op = 0; op < count; ++op) {
    trace.values.push_back({sizes[op], std::min(op + 2, count), true});
    Trace::Operator& traced = trace.operators.emplace_back(
        Trace::Operator{op % 2 == 0 ? "even" : "odd",
                        op % 4 == 0 ? std::vector{op / 4} : std::vector<int>(),
                        {op},
                        {op + 1},
                        {op}});
    traced.seconds = seconds[op];
    traced.result_bytes = traced.working_bytes = traced.backward_start = sizes[op];
    if (skips.empty() || skips[op] <= 0) continue;
    traced.reads.push_back(skips[op]);
    trace.values[skips[op]].freed = op + 1;
  }
  for (int op = 0; op < count; ++op) {
    Trace::Operator& traced = trace.operators[op];
    for (int value = 1; value <= op + 1; ++value) {
      if (trace.values[value].freed > op) traced.forward_peak += trace.values[value].bytes;
    }
    traced.backward_peak = trace.values[op].bytes + sizes[op];
  }
  return trace;
}

Trace uniform_layers(int count) {
  return layers(std::vector<int64_t>(count, 100), std::vector<double>(count, 1));
}

TEST(Chain, EqualsBruteForce) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const int pieces = static_cast<int>(draw_number(random, 1, 6));
    std::vector<Link> links;
    for (int from = 0; from < pieces; ++from) {
      for (int64_t left = draw_number(random, 1, 5); left > 0; --left) {
        const int64_t carried = draw_number(random, 0, 12);
        links.push_back({from,
                         static_cast<int>(draw_number(random, from + 1, pieces)),
                         {},
                         carried + draw_number(random, 0, 12),
                         carried,
                         static_cast<double>(draw_number(random, 0, 50))});
      }
    }
    const int64_t limit = draw_number(random, 5, 45);
    const std::function<double(int, int64_t)> best = [&](int at, int64_t carried) {
      double seconds = at == pieces ? 0 : HUGE_VAL;
      for (const Link& link : links) {
        if (link.from != at || carried + link.peak > limit) continue;
        seconds = std::min(seconds, link.seconds + best(link.to, carried + link.carried));
      }
      return seconds;
    };

    const auto chain = quickest_chain(links, pieces, limit, 64);
    ASSERT_EQ(chain.has_value(), std::isfinite(best(0, 0)));
    ASSERT_EQ(quickest_chain(links, pieces, limit, 2).has_value(), chain.has_value());
    if (!chain) continue;
    Link sum;
    for (const Link& link : *chain) {
      ASSERT_EQ(link.from, sum.to);
      ASSERT_LE(sum.carried + link.peak, limit);
      sum = {0, link.to, {}, 0, sum.carried + link.carried, sum.seconds + link.seconds};
    }
    EXPECT_EQ(sum.to, pieces);
    EXPECT_EQ(sum.seconds, best(0, 0));
  }
}

TEST(Simulator, KeepsRecomputesAndSwapsALayerChainAsWorkedByHand) {
  const Trace trace = uniform_layers(6);
  Simulator simulator(trace, kBytesPerSecond);
  // Five saved values, and the two gradients of the last operator.
  const auto kept = simulator.run(std::vector<PassSegment>{{}}, 6);
  EXPECT_EQ(kept.peak, 700);
  EXPECT_EQ(kept.seconds, 0);

  // Values 1 and 2 are made again; 3 is kept for the second segment, which keeps 4 and 5.
  const auto halves = simulator.run(std::vector<PassSegment>{{0, {true, false}}, {3, {}}}, 6);
  EXPECT_EQ(halves.peak, 500);
  EXPECT_EQ(halves.recomputed, 200);
  EXPECT_NEAR(halves.seconds, 2, 0.01);

  const auto swapped = simulator.run(std::vector<PassSegment>{{0, {false, true}}}, 6);
  EXPECT_EQ(swapped.peak, 300);
  EXPECT_EQ(swapped.swapped, 500);
}

/// Every way to cut the trace and treat its segments.
std::vector<Simulator::Outcome> all_outcomes(const Trace& trace) {
  Simulator simulator(trace, kBytesPerSecond);
  const int count = static_cast<int>(trace.operators.size());
  std::vector<Simulator::Outcome> outcomes;
  std::vector<PassSegment> segments;
  const std::function<void(int)> extend = [&](int op) {
    if (op == count) return outcomes.push_back(simulator.run(segments, count));
    if (op > 0 && segments.back().activation_policy.recompute) extend(op + 1);
    for (int way = 0; way < 4; ++way) {
      segments.push_back({op, {way / 2 == 1, way % 2 == 1}});
      extend(op + 1);
      segments.pop_back();
    }
  };
  extend(0);
  return outcomes;
}

TEST(Planner, MatchesBruteForceOnSmallModels) {
  std::mt19937 random(2);
  int cases = 0;
  int optimal = 0;
  for (int round = 0; round < 24; ++round) {
    std::vector<int64_t> sizes;
    std::vector<double> seconds;
    std::vector<int> skips;
    for (int op = 0; op < 5; ++op) {
      sizes.push_back(draw_number(random, 1, 20));
      seconds.push_back(static_cast<double>(draw_number(random, 1, 20)) / 100);
      skips.push_back(round % 2 == 1 && op == 3 ? 1 : 0);
    }
    const Trace trace = layers(sizes, seconds, skips);
    const auto outcomes = all_outcomes(trace);
    Planner planner(trace, {true, true}, kBytesPerSecond);
    int64_t least = INT64_MAX;
    for (const auto& outcome : outcomes) least = std::min(least, outcome.peak);
    ASSERT_EQ(planner.smallest().outcome.peak, least) << round;

    for (int64_t limit = least; limit <= planner.keeping_all().outcome.peak; ++limit) {
      double best = HUGE_VAL;
      for (const auto& outcome : outcomes) {
        if (outcome.peak <= limit) best = std::min(best, outcome.seconds);
      }
      const ActivationPlan plan = planner.within(limit);
      ASSERT_LE(plan.outcome.peak, limit);
      if (round % 2 == 0) {
        EXPECT_NEAR(plan.outcome.seconds, best, 1e-9) << round;
        continue;
      }
      ++cases;
      optimal += plan.outcome.seconds <= best + 1e-9 ? 1 : 0;
    }
  }
  // With a skip connection: it judges segments one at a time, and two of them share that tensor.
  EXPECT_GE(optimal, cases * 95 / 100) << "of " << cases;
}

TEST(Planner, RecomputingAloneFitsAChainInAboutItsSquareRoot) {
  Planner planner(uniform_layers(400), {true, false}, kBytesPerSecond);
  EXPECT_EQ(planner.keeping_all().outcome.peak, 40100);
  EXPECT_LE(planner.smallest().outcome.peak, 100 * 2 * 20);
  EXPECT_EQ(planner.smallest().outcome.swapped, 0);
  // Half the memory costs about half a forward pass.
  EXPECT_NEAR(planner.within(20000).outcome.seconds, 201, 5);
}

TEST(Planner, UsesOnlyTheMeansAllowed) {
  Planner swapping(uniform_layers(20), {false, true}, kBytesPerSecond);
  EXPECT_EQ(swapping.within(1000).outcome.recomputed, 0);
  EXPECT_EQ(swapping.within(1000).outcome.peak, 1000);
  Planner keeping(uniform_layers(20), {}, kBytesPerSecond);
  EXPECT_EQ(keeping.smallest().outcome.peak, 2100);
}

TEST(Follower, FindsItsPlaceAgainAtAParameterAndPlansAgainForLargerTensors) {
  const auto planner =
      std::make_shared<Planner>(uniform_layers(16), ActivationPolicy{true, false}, 1);
  Follower follower(planner, 2000, planner->within(2000));
  follower.advance("even", 0);
  follower.count_results(100);
  follower.advance("unheard of", -1);
  EXPECT_EQ(follower.place(), 0);
  follower.advance("odd", -1);
  EXPECT_EQ(follower.place(), 1);
  follower.advance("even", 3);
  EXPECT_EQ(follower.place(), 12);

  follower.restart();
  follower.advance("even", 0);
  EXPECT_FALSE(follower.segment().activation_policy.recompute);
  follower.count_results(250);
  follower.advance("odd", -1);
  EXPECT_TRUE(follower.segment().activation_policy.recompute);
  follower.restart();
  follower.advance("even", 0);
  follower.advance("odd", -1);
  EXPECT_FALSE(follower.segment().activation_policy.recompute);
}

}  // namespace
}  // namespace aliquot
