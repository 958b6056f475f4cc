#include "config/declaration.h"

#include <algorithm>
#include <iomanip>

#include "base/error.h"
#include "schedule/program.h"

namespace aliquot {
namespace {

using Domain = OptionSpec::Domain;

Domain one_of(std::vector<std::string> choices) {
  return {.choices = std::move(choices)};
}

Domain positive(std::string description) {
  return {.above = 0, .description = std::move(description)};
}

/// Calls `use` with the value of an option, out of its optional and variant. Unset is nullopt.
template <class Value, class Use>
auto unwrap(const Value& value, const Use& use) {
  if constexpr (requires { value.has_value(); }) {
    return value ? unwrap(*value, use) : use(std::nullopt);
  } else if constexpr (requires { value.index(); }) {
    return std::visit(use, value);
  } else {
    return use(value);
  }
}

template <class Use>
auto with_value(const Options& options, const OptionSpec& spec, const Use& use) {
  return std::visit([&](auto member) { return unwrap(options.*member, use); }, spec.member);
}

/// Writes a value as Python would.
struct Literal {
  std::string operator()(std::nullopt_t /*unset*/) const { return "None"; }
  std::string operator()(bool flag) const { return flag ? "True" : "False"; }
  std::string operator()(const std::string& text) const { return concat('"', text, '"'); }
  std::string operator()(const std::pair<std::string, std::string>& pair) const {
    return concat("(", (*this)(pair.first), ", ", (*this)(pair.second), ")");
  }
  template <class Item>
  std::string operator()(const std::vector<Item>& items) const {
    std::string text;
    for (const Item& item : items) text += (text.empty() ? "" : ", ") + (*this)(item);
    return concat("[", text, "]");
  }
  template <class Number>
  std::string operator()(const Number& number) const {
    return concat(std::setprecision(15), number);
  }
};

std::string spell(const Options& options, const OptionSpec& spec) {
  const std::string value = with_value(options, spec, Literal());
  const bool is_auto = spec.kind == OptionKind::kReplicas && value == "[]";
  return concat(spec.name, "=", is_auto ? R"("auto")" : value);
}

}  // namespace

std::vector<std::string> activations_names() {
  return {"keep", "recompute", "swap"};
}

const std::vector<OptionSpec>& option_specs() {
  using Kind = OptionKind;
  static const std::vector<OptionSpec> kSpecs = {
      {"stage", &Options::stage, Kind::kCount},
      {"precision", &Options::precision, Kind::kPrecision,
       one_of({"auto", "fp32", "bf16", "fp16"})},
      {"keep_fp32", &Options::keep_fp32, Kind::kNames},
      {"max_grad_norm", &Options::max_grad_norm, Kind::kNumber,
       positive("above 0; leave it unset for no clipping")},
      {"transport", &Options::transport, Kind::kChoice, one_of({"auto", "c10d"})},
      {"unit_bytes", &Options::unit_bytes, Kind::kSize,
       positive("above 0; leave it unset to have it chosen")},
      {"timeout", &Options::timeout, Kind::kSeconds,
       Domain{.above = 0, .most = 1e7, .description = "a number of seconds above 0 and up to 1e7"},
       /*may_differ_by_rank=*/true},
      {"weights", &Options::weights, Kind::kPath},
      {"weights_ignore", &Options::weights_ignore, Kind::kNames},
      {"offload", &Options::offload, Kind::kChoice, one_of({"host", "disk"})},
      {"offload_optimizer", &Options::offload_optimizer, Kind::kChoice, one_of({"host", "disk"})},
      {"offload_dir", &Options::offload_dir, Kind::kPath},
      {"activations", &Options::activations, Kind::kChoice, one_of(activations_names())},
      {"memory", &Options::memory, Kind::kSize, positive("above 0; leave it unset for no budget")},
      {"tile_bytes", &Options::tile_bytes, Kind::kSize,
       Domain{.above = -1,
              .description = "a size, or 0 for no tiling; leave it unset to have it chosen"}},
      {"pipeline", &Options::pipeline, Kind::kCount, positive("at least 1")},
      {"schedule", &Options::schedule, Kind::kChoice, one_of(schedule_names())},
      {"cuts", &Options::cuts, Kind::kNames},
      {"replicas", &Options::replicas, Kind::kReplicas},
      {"vertical_sync", &Options::vertical_sync, Kind::kFlag},
      {"tensor", &Options::tensor, Kind::kCount, positive("at least 1")},
      {"tensor_plan", &Options::tensor_plan, Kind::kTensorPlan},
      {"shard_within", &Options::shard_within, Kind::kShardGroup,
       Domain{.choices = {"host"},
              .above = 0,
              .description = R"("host" or a number of ranks of at least 1)"}},
      {"host_copy", &Options::host_copy, Kind::kFlag},
      {"compress", &Options::compress, Kind::kChoice, one_of({"weights", "gradients", "both"})},
      {"average_every", &Options::average_every, Kind::kCount,
       positive("a number of steps of at least 1")},
      {"staleness", &Options::staleness, Kind::kCount,
       Domain{.above = -1, .description = "a number of steps of at least 0"}},
      {"moments", &Options::moments, Kind::kChoice, one_of({"fp32", "8bit"})},
      {"update_in_backward", &Options::update_in_backward, Kind::kFlag},
      {"overlap_param_gather", &Options::overlap_param_gather, Kind::kFlag},
      {"context", &Options::context, Kind::kCount, positive("at least 1")},
      {"experts", &Options::experts, Kind::kCount, positive("at least 1")},
      {"expert_modules", &Options::expert_modules, Kind::kNames},
      // The ranks compare the type of device that each parameter ends up on.
      {"device", &Options::device, Kind::kDevice, {}, /*may_differ_by_rank=*/true},
  };
  return kSpecs;
}

void check_domains(const Options& options) {
  for (const OptionSpec& spec : option_specs()) {
    const Domain& domain = spec.domain;
    const bool valid = with_value(options, spec, [&]<class Value>(const Value& value) {
      if constexpr (std::is_arithmetic_v<Value>) {
        return value > domain.above && value <= domain.most;
      } else if constexpr (std::is_same_v<Value, std::string>) {
        if (spec.kind == OptionKind::kPath && value.empty())
          fail<OptionError>(spec.name, " is an empty string; give a path, or leave it unset");
        if (domain.choices.empty()) return true;
        if (domain.description.empty()) check_choice(spec.name, value, domain.choices);
        return std::ranges::count(domain.choices, value) > 0;
      } else {
        return true;
      }
    });
    if (!valid) fail<OptionError>(spell(options, spec), " is not ", domain.description);
  }
}

std::string spell_option(const Options& options, std::string_view name) {
  const auto spec = std::ranges::find(option_specs(), name, &OptionSpec::name);
  if (spec == option_specs().end()) fail("there is no option called ", name);
  return spell(options, *spec);
}

std::vector<std::string> fingerprint_of(const Options& options) {
  std::vector<std::string> lines;
  for (const OptionSpec& spec : option_specs()) {
    if (spec.may_differ_by_rank) continue;
    const std::string line = spell(options, spec);
    const bool is_path = spec.kind == OptionKind::kPath && line != spell({}, spec);
    lines.push_back(is_path ? spec.name + " is set" : line);
  }
  return lines;
}

}  // namespace aliquot
