// A ZeRO-3 step's control traffic on many accelerators: the engine's own Layout, FetchOrder and
// Negotiator, without tensors.
#include <gtest/gtest.h>

#include "base/codec.h"
#include "simulated_job.h"
#include "solver/fetch_order.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

std::vector<ParameterSpec> llama_3(int layers, int64_t width, int64_t hidden) {
  constexpr int64_t kVocabulary = 128'256;
  constexpr int64_t kKeyWidth = 1024;
  std::vector<ParameterSpec> specs;
  const auto add = [&](std::initializer_list<int64_t> rows) {
    for (const int64_t each : rows) specs.push_back({"", {each, width}, 1, Format::kBf16, 2});
  };
  add({kVocabulary});
  for (int layer = 0; layer < layers; ++layer)
    add({1, width, kKeyWidth, kKeyWidth, width, 1, hidden, hidden, hidden});
  add({1, kVocabulary});
  return specs;
}

struct SteadyStep {
  SimulatedJob::Program program;
  /// An all-gather or a reduce-scatter is of one bucket.
  int64_t collectives = 0;
};

SteadyStep steady_step(const std::vector<ParameterSpec>& specs, int ranks) {
  const Layout layout(specs, ranks, default_unit_bytes(specs, ranks, Interconnect::kAccelerator),
                      Cut::kEven);
  SteadyStep step;
  const auto fetch = [&](int unit) {
    step.program.push_back({{RequestKind::kCoalesced, 1, "read", encode(unit)}, true, true});
    step.collectives += std::ssize(layout.units()[unit].buckets);
  };
  FetchOrder order(layout, gather_budget(layout), fetch, [](int) {});
  const auto use = [&](int parameter, bool backward) {
    order.approach(parameter, backward);
    order.acquire(parameter);
    order.release(parameter);
  };
  const auto count = static_cast<int>(specs.size());
  // The first step teaches the order to prefetch in.
  for (int round = 0; round < 2; ++round) {
    step = {};
    for (int parameter = 0; parameter < count; ++parameter) use(parameter, false);
    for (int parameter = count - 1; parameter >= 0; --parameter) {
      use(parameter, true);
      if (parameter != layout.unit_of(parameter).parameters.front()) continue;
      for (const int bucket : layout.unit_of(parameter).buckets) {
        const std::string spans = encode(layout.buckets()[bucket].spans);
        step.program.push_back({{RequestKind::kWork, 1, "reduce", spans}});
        ++step.collectives;
      }
    }
    order.clear();
  }
  // The ranks meet, sum their gradients' norms, and publish their weights.
  for (const size_t terms : {size_t{0}, specs.size(), size_t{0}})
    step.program.push_back({{RequestKind::kSyncPoint, 1, "step", "", {}, std::vector(terms, 1.0)}});
  return step;
}

SimulatedJob::Load busiest_rank(const std::vector<ParameterSpec>& specs, int ranks) {
  const SteadyStep step = steady_step(specs, ranks);
  SimulatedJob job(ranks, 0);
  EXPECT_TRUE(job.run([&](int) -> auto& { return step.program; }));
  return std::ranges::max(job.loads, {}, &SimulatedJob::Load::bytes);
}

void expect_load_not_to_grow(const std::vector<ParameterSpec>& specs) {
  const SimulatedJob::Load few = busiest_rank(specs, 16);
  const SimulatedJob::Load many = busiest_rank(specs, 1024);
  EXPECT_GT(few.messages, std::ssize(specs));
  EXPECT_LE(many.messages, few.messages);
  EXPECT_LE(many.bytes, few.bytes * 11 / 10);
  std::cout << "busiest rank's messages: " << few.messages << " of 16 ranks, " << many.messages
            << " of 1024; collectives: " << steady_step(specs, 1024).collectives << "\n";
}

TEST(Scale, Llama3With8BillionParameters) {
  const std::vector<ParameterSpec> specs = llama_3(32, 4096, 14'336);
  expect_load_not_to_grow(specs);
  // FSDP2 has two all-gathers and a reduce-scatter for each layer, and for the rest.
  constexpr int kOfFsdp2 = 3 * 33;
  for (const int ranks : {16, 1024}) EXPECT_LT(steady_step(specs, ranks).collectives, 3 * kOfFsdp2);
}

TEST(Scale, Llama3With70BillionParameters) {
  expect_load_not_to_grow(llama_3(80, 8192, 28'672));
}

}  // namespace
}  // namespace aliquot
