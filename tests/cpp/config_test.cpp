#include "config/config.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "config/compatibility.h"
#include "config/declaration.h"
#include "errors.h"

namespace aliquot {
namespace {

struct AnyField {
  template <class Type>
  operator Type() const {
    return Type();
  }
};

/// The most initialisers that an aggregate takes.
template <class Aggregate, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Aggregate{Fields()..., AnyField()}; }) {
    return count_fields<Aggregate, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

TEST(Config, EveryFieldOfOptionsIsDeclaredOnce) {
  const Options options;
  std::set<const void*> fields;
  std::set<std::string> names;
  for (const OptionSpec& spec : option_specs()) {
    std::visit([&](auto member) { fields.insert(&(options.*member)); }, spec.member);
    names.insert(spec.name);
  }
  EXPECT_EQ(option_specs().size(), count_fields<Options>());
  EXPECT_EQ(fields.size(), count_fields<Options>());
  EXPECT_EQ(names.size(), count_fields<Options>());
}

TEST(Config, RulesQuoteOnlyDeclaredOptions) {
  for (const CompatibilityRule& rule : compatibility_rules()) {
    std::vector<Feature> features = rule.others;
    features.push_back(rule.feature);
    for (const Feature& feature : features) {
      if (feature.option.empty()) continue;
      EXPECT_NO_THROW(spell_option({}, feature.option)) << feature.label;
    }
  }
}

TEST(Config, RanksCompareAllButPathsTimeoutsAndDevices) {
  const auto lines = fingerprint_of({.timeout = 1, .offload_dir = "a", .device = "cuda:0"});
  EXPECT_EQ(lines, fingerprint_of({.timeout = 2, .offload_dir = "b", .device = "cuda:1"}));
  EXPECT_NE(lines, fingerprint_of({}));
  EXPECT_NE(fingerprint_of({.max_grad_norm = 1}), fingerprint_of({.max_grad_norm = 1 + 1e-12}));
  EXPECT_NE(fingerprint_of({.tensor_plan = {{"a", "row"}}}),
            fingerprint_of({.tensor_plan = {{"a", "column"}}}));
  EXPECT_EQ(std::ranges::count(fingerprint_of({.replicas = {{2, 1}}}), "replicas=[2, 1]"), 1);
}

TEST(Config, OptionsChooseOneStepMode) {
  EXPECT_TRUE(resolve({}).steps<config::Synchronous>());
  EXPECT_TRUE(resolve({.update_in_backward = true}).steps<config::InBackward>());
  EXPECT_EQ(std::get<config::LocalSgd>(resolve({.average_every = 4}).step).period, 4);
  EXPECT_EQ(std::get<config::Served>(resolve({.staleness = 0}).step).staleness, 0);
  const Config delayed = resolve({.pipeline = 2, .schedule = "pipedream", .vertical_sync = true});
  EXPECT_TRUE(std::get<config::Delayed>(delayed.step).vertical_sync);
}

TEST(Config, StringsBecomeEnumerators) {
  EXPECT_EQ(resolve({.schedule = "zero-bubble"}).pipeline.schedule, Schedule::kZeroBubble);
  EXPECT_EQ(resolve({.schedule = "pipedream-2bw"}).pipeline.schedule, Schedule::kPipeDream2BW);
  EXPECT_THROW(resolve({.schedule = "zerobubble"}), OptionError);
  EXPECT_EQ(resolve({.precision = "fp16"}).precision, Format::kF16);
  EXPECT_EQ(resolve({}).precision, std::nullopt);
  EXPECT_EQ(resolve({.activations = "swap"}).activations, config::Activations::kSwap);
  EXPECT_EQ(resolve({.offload = "host", .offload_optimizer = "disk", .offload_dir = "a"}).offload,
            (Locations{Location::kHost, Location::kHost, Location::kDisk}));
}

TEST(Config, ARefusalGivesBothValuesTheReasonAndARemedy) {
  EXPECT_EQ(error_of([] { resolve({.stage = 1, .host_copy = true}); }),
            "host_copy=True cannot be used with stage=1: every rank has all the weights already; "
            "use stage=3");
}

TEST(Config, OffloadingToTheHostOfACpuRefusesNoOptimizer) {
  ModelTraits model{.has_host_tier = false,
                    .optimizer = {.name = "RMSprop", .unfused = true, .can_offload = false}};
  EXPECT_NO_THROW(check_compatibility({.offload = "host"}, model));
  model.has_host_tier = true;
  EXPECT_THROW(check_compatibility({.offload = "host"}, model), OptionError);
}

}  // namespace
}  // namespace aliquot
