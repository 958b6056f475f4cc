#include "base/layout.h"

#include <gtest/gtest.h>

#include <random>

#include "solver/memory.h"

namespace aliquot {
namespace {

ParameterSpec bf16(int64_t size, bool trainable = true) {
  return {"p", {size}, 1, Format::kBf16, 2, trainable};
}

void expect_exact_shares(const Layout& layout) {
  for (int unit = 0; unit < std::ssize(layout.units()); ++unit) {
    const Layout::Unit& entry = layout.units()[unit];
    std::vector<int> owners(entry.size);
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      int64_t filled = 0;
      for (const int bucket : entry.buckets) {
        const Range slice = layout.slice(bucket, rank);
        if (slice.empty()) continue;
        ASSERT_EQ(layout.in_shard(bucket, rank, slice), (Range{filled, filled + slice.size()}));
        ASSERT_LE(slice.size() * entry.element_bytes * (layout.ranks() - 1),
                  layout.receive_bytes());
        filled += slice.size();
        for (int64_t i = slice.begin; i < slice.end; ++i) ++owners.at(i);
      }
      ASSERT_EQ(layout.shard_size(unit, rank), filled);
    }
    ASSERT_EQ(std::count(owners.begin(), owners.end(), 1), entry.size);
  }
}

void expect_parameters_apart(const Layout& layout) {
  std::vector<int64_t> ends(layout.units().size());
  for (const Layout::Parameter& parameter : layout.parameters()) {
    ASSERT_GE(parameter.range.begin, std::exchange(ends[parameter.unit], parameter.range.end));
    ASSERT_EQ(parameter.range.begin * parameter.element_bytes % 64, 0);
    ASSERT_EQ(layout.units()[parameter.unit].type, parameter.type);
    ASSERT_EQ(layout.units()[parameter.unit].trainable, parameter.trainable);
    int64_t covered = 0;
    for (const int span : parameter.spans) {
      for (int rank = 0; rank < layout.ranks(); ++rank) covered += layout.piece(span, rank).size();
    }
    ASSERT_EQ(covered, parameter.numel());
  }
}

TEST(Layout, EveryElementHasOneOwnerWhateverTheSizes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<ParameterSpec> specs(random() % 12);
    for (ParameterSpec& spec : specs) {
      const auto size = static_cast<int64_t>(random() % (1U << random() % 18));
      spec = random() % 2 == 0 ? bf16(size, random() % 4 != 0) : ParameterSpec{"p", {size}};
    }
    const Layout layout(specs, static_cast<int>(1 + random() % 9), int64_t{1} << random() % 20,
                        trial % 3 == 0 ? Cut::kWholeTensors : Cut::kEven);
    SCOPED_TRACE(trial);
    expect_exact_shares(layout);
    expect_parameters_apart(layout);
  }
}

TEST(Layout, ALargeTensorIsExchangedInBoundedBuckets) {
  const Layout layout({bf16(100 * kMiB)}, 4, 8 * kMiB, Cut::kEven);
  EXPECT_EQ(layout.units().size(), 1);
  EXPECT_LE(layout.send_bytes(), 8 * kMiB);
}

TEST(Layout, UnitsAndBucketsDoNotShrinkAsRanksAreAdded) {
  const std::vector specs(200, bf16(40 * kMiB));
  for (const Interconnect interconnect :
       {Interconnect::kSharedMemory, Interconnect::kGloo, Interconnect::kAccelerator}) {
    int64_t before = 0;
    for (int ranks = 1; ranks <= 1024; ranks *= 2) {
      const int64_t unit_bytes = default_unit_bytes(specs, ranks, interconnect);
      EXPECT_GE(unit_bytes, std::exchange(before, unit_bytes));
      EXPECT_GT(Layout(specs, ranks, unit_bytes, Cut::kEven).send_bytes(), unit_bytes / 2);
    }
  }
}

TEST(Layout, WholeTensorsAreSpreadEvenly) {
  const Layout layout(std::vector(12, bf16(4096)), 3, 1, Cut::kWholeTensors);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(predict_state(layout, zero_preset(3), rank, 2).total(), 14 * 4 * 4096);
  }
}

TEST(Plan, StateFollowsEachStagesFormula) {
  constexpr int64_t kSize = 64 * kMiB;
  const Layout layout(std::vector(64, bf16(kMiB)), 64, 8 * kMiB, Cut::kEven);
  const std::array expected{14 * kSize, 4 * kSize + 10 * kSize / 64, 2 * kSize + 12 * kSize / 64,
                            14 * kSize / 64};
  for (int stage = 0; stage < 4; ++stage) {
    EXPECT_EQ(predict_state(layout, zero_preset(stage), 5, 2).total(), expected.at(stage));
  }
  EXPECT_EQ(predict_data_parallel(layout, 2).total(), 16 * kSize);
}

TEST(Layout, AnExpertLiesOnItsHomesAlone) {
  constexpr int kExperts = 5;
  constexpr int64_t kEach = 777;
  ParameterSpec stacked = bf16(kExperts * kEach);
  stacked.shape = {kExperts, kEach};
  stacked.expert = {kExperts};
  for (const auto& [ranks, expert_ranks] : {std::pair(3, 3), {6, 3}, {8, 8}, {4, 1}}) {
    const Layout layout({bf16(100), stacked}, ranks, 1024, Cut::kEven, expert_ranks);
    expect_exact_shares(layout);
    const Layout::Parameter& entry = layout.parameters()[1];
    for (const int span : entry.spans) {
      for (int rank = 0; rank < ranks; ++rank) {
        const Range piece = layout.piece(span, rank);
        if (piece.empty()) continue;
        const Range own = experts_at(rank % expert_ranks, kExperts, expert_ranks);
        EXPECT_GE(piece.begin - entry.range.begin, own.begin * kEach);
        EXPECT_LE(piece.end - entry.range.begin, own.end * kEach);
      }
    }
  }
}

}  // namespace
}  // namespace aliquot
