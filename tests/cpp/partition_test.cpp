#include "solver/partition.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <set>

#include "errors.h"

namespace aliquot {
namespace {

LayerChain equal_chain(int count) {
  LayerChain chain;
  chain.layers.resize(count);
  chain.parameters.assign(count, {400, 100});
  chain.tensors.resize(count - 1);
  for (int layer = 0; layer < count; ++layer) {
    chain.layers[layer] = {0.1, 100, {layer}};
    if (layer > 0) chain.tensors[layer - 1] = {10, layer - 1, {layer}};
  }
  return chain;
}

/// With skips, tied parameters, and so few different costs that many partitions are as quick.
LayerChain tangled_chain(int count, std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  LayerChain chain = equal_chain(count);
  for (int layer = 0; layer < count; ++layer) {
    chain.layers[layer] = {
        0.1 * below(5), 50L * below(4), {layer, below(3) ? layer : below(count)}};
    chain.parameters[layer] = {101L * below(5), 25L * below(3)};
    if (layer == count - 1) break;
    chain.tensors[layer].bytes = 21L * below(4);
    for (int reader = layer + 2; reader < count; ++reader) {
      if (below(count) == 0) chain.tensors[layer].readers.push_back(reader);
    }
  }
  return chain;
}

/// Straight from the definitions in the header.
Partition price_by_definition(const LayerChain& chain, const PartitionRequest& request,
                              const std::vector<int>& cuts, const std::vector<int>& replicas) {
  const PipelineShape shape{replicas, request.chunks};
  const std::vector<int64_t> passes =
      passes_in_flight(request.schedule, shape, request.micro_batches);
  Partition priced{cuts, replicas, std::vector<double>(shape.stages()),
                   std::vector<int64_t>(shape.stages())};
  for (int stage = 0; stage < shape.stages(); ++stage) {
    const auto inside = [&](int layer) {
      return std::ranges::upper_bound(cuts, layer) - cuts.begin() == stage;
    };
    double seconds = 0;
    int64_t saved = 0, state = 0, gradients = 0, received = 0, sent = 0;
    std::set<int> parameters;
    for (int layer = 0; layer < std::ssize(chain.layers); ++layer) {
      if (!inside(layer)) continue;
      const LayerChain::Layer& own = chain.layers[layer];
      seconds += own.seconds;
      saved += own.saved_bytes;
      parameters.insert(own.parameters.begin(), own.parameters.end());
    }
    for (const int parameter : parameters) {
      state += chain.parameters[parameter].state_bytes;
      gradients += chain.parameters[parameter].gradient_bytes;
    }
    for (const auto& [bytes, maker, readers] : chain.tensors) {
      if (inside(maker) && !std::ranges::all_of(readers, inside)) sent += bytes;
      if (!inside(maker) && std::ranges::any_of(readers, inside)) received += bytes;
    }
    const int pipeline_rank = shape.pipeline_rank_of(stage);
    const int r = replicas[pipeline_rank];
    priced.seconds[stage] =
        (seconds + (2 * (received + sent) + 4.0 * gradients * (r - 1) / r) / request.bandwidth) / r;
    priced.bytes[stage] =
        (request.sharded ? (state + r - 1) / r : state) +
        (passes[pipeline_rank] * (saved + received) + shape.chunks - 1) / shape.chunks;
  }
  return priced;
}

/// All ways to cut `count` things into `parts`.
std::vector<std::vector<int>> all_cuts(int count, int parts) {
  std::vector<std::vector<int>> all;
  for (unsigned chosen = 0; chosen < 1U << (count - 1); ++chosen) {
    if (std::popcount(chosen) != parts - 1) continue;
    std::vector<int>& cuts = all.emplace_back();
    for (int at = 1; at < count; ++at) {
      if (chosen >> (at - 1) & 1) cuts.push_back(at);
    }
  }
  return all;
}

std::vector<Partition> all_partitions(const LayerChain& chain, const PartitionRequest& request) {
  std::vector<Partition> all;
  for (std::vector<int> replicas : all_cuts(request.workers, request.pipeline_ranks)) {
    replicas.push_back(request.workers);
    std::adjacent_difference(replicas.begin(), replicas.end(), replicas.begin());
    if (!request.replicas.empty() && replicas != request.replicas) continue;
    if (error_of([&] {
          check_shape(request.schedule, {replicas, request.chunks});
        }) != "no error") {
      continue;
    }
    for (const std::vector<int>& cuts :
         all_cuts(static_cast<int>(chain.layers.size()), request.pipeline_ranks * request.chunks)) {
      if (!request.cuts.empty() && cuts != request.cuts) continue;
      all.push_back(price_by_definition(chain, request, cuts, replicas));
    }
  }
  return all;
}

double slowest_stage(const Partition& made) {
  return std::ranges::max(made.seconds);
}
int64_t largest_stage(const Partition& made) {
  return std::ranges::max(made.bytes);
}

double squared_times(const Partition& made) {
  double sum = 0;
  for (size_t stage = 0; stage < made.seconds.size(); ++stage) {
    sum += made.replicas[stage % made.replicas.size()] * made.seconds[stage] * made.seconds[stage];
  }
  return sum;
}

PartitionRequest random_request(int layers, std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  PartitionRequest request{.schedule = static_cast<Schedule>(below(6)),
                           .pipeline_ranks = 1 + below(4)};
  if (request.schedule == Schedule::kInterleaved && 2 * request.pipeline_ranks <= layers) {
    request.chunks = 2;
  }
  request.workers = allows_uneven_replicas(request.schedule, request.chunks)
                        ? request.pipeline_ranks + below(5)
                        : request.pipeline_ranks * (1 + below(2));
  request.bandwidth = below(2) ? 1e3 : 1e5;
  request.sharded = below(2);
  request.micro_batches = 1 + below(8);
  return request;
}

TEST(Partition, EqualsBruteForce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    SCOPED_TRACE(trial);
    const int layers = 4 + trial % 5;
    const LayerChain chain = tangled_chain(layers, random);
    PartitionRequest request = random_request(layers, random);
    std::vector<Partition> all = all_partitions(chain, request);
    const Partition any = all[random() % all.size()];
    if (trial % 7 == 0) request.replicas = any.replicas;
    if (trial % 11 == 0) request.cuts = any.cuts;
    if (trial % 4 != 0) request.memory = largest_stage(any) * request.chunks * 9 / 10;
    if (trial % 7 == 0 || trial % 11 == 0) all = all_partitions(chain, request);

    const int64_t limit = std::max(request.memory.value_or(INT64_MAX) / request.chunks,
                                   largest_stage(std::ranges::min(all, {}, largest_stage)));
    std::erase_if(all, [&](const Partition& each) { return largest_stage(each) > limit; });
    const double slowest = slowest_stage(std::ranges::min(all, {}, slowest_stage));
    std::erase_if(all,
                  [&](const Partition& each) { return slowest_stage(each) > slowest + 1e-12; });

    const Partition found = partition(chain, request);
    const auto same = std::ranges::find_if(all, [&](const Partition& each) {
      return each.cuts == found.cuts && each.replicas == found.replicas;
    });
    ASSERT_TRUE(same != all.end());
    ASSERT_EQ(found.bytes, same->bytes);
    ASSERT_NEAR(slowest_stage(found), slowest, 1e-12);
    ASSERT_NEAR(squared_times(found), squared_times(std::ranges::min(all, {}, squared_times)),
                1e-9);
  }
}

TEST(Partition, BalancesEvenWhereOneLayerSetsThePace) {
  EXPECT_EQ(partition(equal_chain(16), {.pipeline_ranks = 2, .workers = 2}).cuts, std::vector{8});
  LayerChain chain = equal_chain(13);
  chain.layers.back().seconds = 100;
  EXPECT_EQ(partition(chain, {.pipeline_ranks = 4, .workers = 4}).cuts, (std::vector{4, 8, 12}));
}

TEST(Partition, GivesEarlyStagesFewerLayersAsTheyHoldMorePasses) {
  // A layer takes 400 + 2 x 100 in the first stage and 400 + 100 in the second.
  const Partition found =
      partition(equal_chain(22), {.pipeline_ranks = 2, .workers = 2, .memory = 6100});
  EXPECT_EQ(found.cuts, std::vector{10});
  EXPECT_EQ(found.bytes, (std::vector<int64_t>{6000, 6010}));
}

TEST(Partition, ReplicatesTheLayersWithFewWeights) {
  // As PipeDream does with VGG-16.
  LayerChain chain = equal_chain(16);
  chain.parameters.back().gradient_bytes = int64_t{1} << 30;
  const Partition found = partition(chain, {.pipeline_ranks = 2, .workers = 16});
  EXPECT_EQ(found.replicas, (std::vector{15, 1}));
  EXPECT_EQ(found.cuts, std::vector{15});
}

TEST(Partition, TakesALongChain) {
  const Partition found = partition(equal_chain(1500), {.pipeline_ranks = 16, .workers = 20});
  EXPECT_NEAR(slowest_stage(found), 7.5, 1e-3);
}

TEST(Partition, RefusesWhatCannotBeMade) {
  const LayerChain chain = equal_chain(3);
  const auto refusal = [&](const PartitionRequest& request) {
    return error_of([&] { partition(chain, request); });
  };
  EXPECT_EQ(refusal({.pipeline_ranks = 4, .workers = 4}), "3 layers cannot make 4 stages");
  EXPECT_EQ(refusal({.pipeline_ranks = 3, .workers = 2}), "2 ranks are too few for 3 stages");
  EXPECT_EQ(refusal({.pipeline_ranks = 3, .workers = 3, .cuts = {2, 2}}),
            "the cuts do not divide 3 layers into 3 stages");
  EXPECT_THROW(
      partition(chain, {.schedule = Schedule::kPipeDream2BW, .pipeline_ranks = 2, .workers = 3}),
      OptionError);
}

}  // namespace
}  // namespace aliquot
