#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "report/drawing.h"
#include "report/markup.h"
#include "report/recorder.h"
#include "solver/fetch_order.h"

namespace aliquot {
namespace {

Footprint with_activations(int64_t bytes) {
  Footprint footprint;
  footprint[Kind::kActivations] = bytes;
  return footprint;
}

TEST(Markup, TextStaysText) {
  EXPECT_EQ(escaped("<a b='c' d=\"&\">"), "&#60;a b=&#39;c&#39; d=&#34;&#38;&#34;&#62;");
  EXPECT_EQ(escaped("é\n\xFF\x01"), "é\n\uFFFD\uFFFD");
  EXPECT_EQ(printable("a\nb\x1B\xEF\xBF\xBF"), "a\uFFFDb\uFFFD\uFFFD");
}

TEST(Timeline, ThinningKeepsThePeakAndTheEnd) {
  std::mt19937 random(1);
  std::vector<MemorySample> samples(5000);
  for (int i = 0; i < std::ssize(samples); ++i)
    samples[i] = {0.001 * i, with_activations(static_cast<int64_t>(random() % 1'000'000))};
  const auto total = [](const MemorySample& sample) { return sample.bytes.total(); };
  const std::vector<MemorySample> few = thinned(samples, 100);
  EXPECT_NEAR(few.size(), 100, 3);
  EXPECT_EQ(total(std::ranges::max(few, {}, total)), total(std::ranges::max(samples, {}, total)));
  EXPECT_EQ(few.back().time, samples.back().time);
}

TEST(Drawing, AWaitIsAGapInTheSchedule) {
  const RankTimeline rank{0,
                          {{Lane::kPasses, Activity::kForward, 0, 1, "forward 7"},
                           {Lane::kEngine, Activity::kWait, 0, 0.75, "wait"}},
                          {{1, with_activations(1)}}};
  const std::string picture = draw({"", "", {rank}});
  EXPECT_NE(picture.find("forward 7: 250 ms"), std::string::npos);
  EXPECT_EQ(picture.find(": 1000 ms"), std::string::npos);
}

TEST(Recorder, ItNamesThePeakWhileOtherThreadsWrite) {
  std::atomic<int64_t> bytes = 1;
  const auto recorder =
      Recorder::start({&bytes, {"head"}, [&] { return with_activations(bytes); }});
  EXPECT_THROW(Recorder::start({}), Error);
  std::thread worker([] {
    for (int i = 0; i < 100; ++i)
      Recorder::current()->add_phase(Lane::kTransfers, Activity::kTransfer, 0, "sum");
  });
  const auto held = Recorder::hold(&bytes, "gathered", 0);
  EXPECT_EQ(Recorder::hold(&worker, "gathered", 0), nullptr);
  for (const auto& [layer, size] : {std::pair("head", 5), {"body", 9}, {"stem", 7}}) {
    bytes = size;
    recorder->add_operator(recorder->now(), layer, true);
  }
  worker.join();
  const RankTimeline timeline = recorder->finish();
  EXPECT_EQ(Recorder::current(), nullptr);
  EXPECT_EQ(timeline.peak.bytes.total(), 9);
  EXPECT_EQ(timeline.peak_cause, "the backward pass of body");
  EXPECT_EQ(timeline.intervals.size(), 103);
  ASSERT_EQ(timeline.residences.size(), 1);
  EXPECT_EQ(timeline.residences[0].end, timeline.end());
}

TEST(FetchOrder, ItFetchesAheadOnceItHasSeenAPass) {
  const Layout layout(std::vector(6, ParameterSpec{"weight", {256}}), 2, kKiB, Cut::kEven);
  std::vector<int> started;
  FetchOrder order(
      layout, 3 * kKiB, [&](int unit) { started.push_back(unit); }, [](int) {});
  for (int parameter = 0; parameter < 6; ++parameter) order.approach(parameter, false);
  order.clear();
  EXPECT_EQ(std::exchange(started, {}), (std::vector{0, 1, 2, 3, 4, 5}));
  order.approach(0, false);
  EXPECT_EQ(started, (std::vector{0, 1, 2}));
  order.acquire(0);
  order.clear();
  EXPECT_EQ(order.bytes(), kKiB);
  EXPECT_EQ(order.peak_bytes(), 3 * kKiB);
}

TEST(FetchOrder, ItFetchesTheNextLayerAheadHoweverLargeTheLayersAre) {
  std::vector<ParameterSpec> specs;
  for (int layer = 0; layer < 4; ++layer) {
    specs.push_back({"norm", {8}});
    specs.push_back({"weight", {64, 64}});
  }
  const Layout layout(specs, 2, kKiB, Cut::kEven);
  std::vector<bool> there(layout.units().size());
  FetchOrder order(
      layout, 3 * kKiB, [&](int unit) { there[unit] = true; },
      [&](int unit) { there[unit] = false; });
  for (int parameter = 0; parameter < 8; ++parameter) order.approach(parameter, false);
  order.clear();
  for (int parameter = 0; parameter < 6; ++parameter) {
    order.approach(parameter, false);
    const int next_weight = parameter + 1 + parameter % 2;
    EXPECT_TRUE(there[layout.parameters()[next_weight].unit]) << parameter;
  }
  EXPECT_LT(order.peak_bytes(), 33 * kKiB);
}

}  // namespace
}  // namespace aliquot
