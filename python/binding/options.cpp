// The part of aliquot._engine that is made from the declaration of the options and their rules.
#include "binding.h"
#include "config/compatibility.h"
#include "config/config.h"
#include "config/declaration.h"

namespace aliquot {
namespace {

/// A path need not be text, so Python sees it as bytes.
void bind_path(py::class_<Options>& options, const OptionSpec& spec) {
  const auto member = std::get<std::optional<std::string> Options::*>(spec.member);
  options.def_property(
      spec.name.c_str(),
      [member](const Options& self) -> std::optional<py::bytes> { return self.*member; },
      [member](Options& self, const std::string& path) { self.*member = path; });
}

void bind_declaration(py::module_& module) {
  py::enum_<OptionKind>(module, "OptionKind")
      .value("FLAG", OptionKind::kFlag)
      .value("COUNT", OptionKind::kCount)
      .value("NUMBER", OptionKind::kNumber)
      .value("SECONDS", OptionKind::kSeconds)
      .value("SIZE", OptionKind::kSize)
      .value("CHOICE", OptionKind::kChoice)
      .value("PRECISION", OptionKind::kPrecision)
      .value("DEVICE", OptionKind::kDevice)
      .value("PATH", OptionKind::kPath)
      .value("NAMES", OptionKind::kNames)
      .value("REPLICAS", OptionKind::kReplicas)
      .value("SHARD_GROUP", OptionKind::kShardGroup)
      .value("TENSOR_PLAN", OptionKind::kTensorPlan);
  module.def("option_specs", [] {
    py::dict specs;
    for (const OptionSpec& spec : option_specs())
      specs[spec.name.c_str()] = py::make_tuple(spec.kind, spec.domain.choices);
    return specs;
  });
  module.def("compatibility_rules", [] {
    py::list rules;
    for (const CompatibilityRule& rule : compatibility_rules()) {
      py::dict others;
      for (const Feature& other : rule.others) others[other.label.c_str()] = other.option;
      const bool needs = rule.relation == CompatibilityRule::Relation::kNeeds;
      rules.append(py::make_tuple(rule.feature.label, needs, others, rule.reason));
    }
    return rules;
  });
}

}  // namespace

void bind_options(py::module_& module) {
  bind_declaration(module);
  py::class_<Options> options(module, "Options");
  options.def(py::init<>()).def("check", [](const Options& self) { resolve(self); });
  options.def("check_each", [](const Options& self) {
    check_domains(self);
    zero_preset(self.stage);
  });
  for (const OptionSpec& spec : option_specs()) {
    if (spec.kind == OptionKind::kPath) {
      bind_path(options, spec);
    } else {
      std::visit([&](auto member) { options.def_readwrite(spec.name.c_str(), member); },
                 spec.member);
    }
  }
}

}  // namespace aliquot
