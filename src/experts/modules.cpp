#include "experts/modules.h"

#include <fnmatch.h>

#include <map>

#include "base/error.h"
#include "base/patterns.h"
#include "base/transformed.h"

namespace aliquot {
namespace {

/// The outermost module above the parameter `name` that one of `patterns` matches, or nothing.
std::string module_matching(const std::string& name, const std::vector<std::string>& patterns) {
  for (size_t end = name.find('.'); end != std::string::npos; end = name.find('.', end + 1)) {
    std::string module = name.substr(0, end);
    const auto matches = [&](const std::string& pattern) {
      return ::fnmatch(pattern.c_str(), module.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(patterns, matches)) return module;
  }
  return "";
}

/// The name of the child of `module` that holds the parameter `name`; nothing for its own.
std::string child_holding(const std::string& module, const std::string& name) {
  const size_t end = name.find('.', module.size() + 1);
  return end == std::string::npos ? "" : name.substr(0, end);
}

[[noreturn]] void refuse_module(const std::string& module, const std::string& why) {
  fail<OptionError>("experts= cannot divide '", module, "': ", why,
                    ". In expert_modules=, name modules that hold a list of experts, or whose "
                    "parameters have one slice for each along their first dimension");
}

ExpertModule stacked_module(std::vector<ParameterSpec>& specs, const std::string& name,
                            const std::vector<int>& all, const ParameterSpec& first) {
  ExpertModule module{name, static_cast<int>(first.shape.front()), {}, {}, all};
  const bool is_ambiguous = std::ranges::count(first.shape, module.count) > 1;
  for (const int parameter : all) {
    ParameterSpec& spec = specs[parameter];
    const bool counts = !spec.shape.empty() && spec.shape.front() == module.count;
    const bool is_own = child_holding(name, spec.name).empty();
    if (!counts && is_own && spec.shape.size() > 2)
      refuse_module(name,
                    concat("'", spec.name, "' and '", first.name, "' differ in their first size"));
    if (counts && is_own && spec.shape.size() == 1 && is_ambiguous)
      refuse_module(
          name, concat("'", spec.name, "' may have a value for each expert, or for each feature"));
    if (!counts || (spec.shape.size() == 1 && is_ambiguous)) continue;
    spec.expert = {module.count};
    module.parameters.push_back(parameter);
  }
  return module;
}

ExpertModule listed_module(std::vector<ParameterSpec>& specs, std::string name,
                           const std::vector<int>& all) {
  const std::string parent = name.substr(0, name.rfind('.') + 1);
  std::vector<std::string> children;
  // As in DeepSpeed's layers, the list may lie deeper.
  while (children.size() < 2) {
    if (!children.empty()) name = std::exchange(children, {}).front();
    for (const int parameter : all) {
      const std::string child = child_holding(name, specs[parameter].name);
      if (child.empty())
        refuse_module(name,
                      concat("'", specs[parameter].name, "' is neither an expert's nor stacked"));
      if (std::ranges::count(children, child) == 0) children.push_back(child);
    }
    if (children.front().ends_with(".0")) break;
  }
  if (std::ranges::count(children, name + ".experts") > 0)
    refuse_module(name, concat("it is the layer around '", name, ".experts'"));
  ExpertModule module{name, static_cast<int>(children.size()), children, all};
  for (const int parameter : all) {
    const auto child = std::ranges::find(children, child_holding(name, specs[parameter].name));
    specs[parameter].expert = {module.count, static_cast<int>(child - children.begin())};
  }
  for (int parameter = 0; parameter < std::ssize(specs); ++parameter) {
    if (specs[parameter].name.starts_with(parent)) module.uncut.push_back(parameter);
  }
  return module;
}

}  // namespace

std::vector<ExpertModule> find_experts(std::vector<ParameterSpec>& specs,
                                       const std::vector<std::string>& patterns,
                                       const std::vector<std::string>& own_plan) {
  require_matches("expert_modules", patterns, transformed(specs, &ParameterSpec::name));
  std::vector<std::string> all = patterns;
  all.insert(all.end(), own_plan.begin(), own_plan.end());
  if (all.empty()) all = {"experts", "*.experts"};
  std::map<std::string, std::vector<int>> by_module;
  for (int parameter = 0; parameter < std::ssize(specs); ++parameter) {
    const std::string& name = specs[parameter].name;
    std::string module = module_matching(name, all);
    if (module.empty()) continue;
    // PEFT wraps the module once for each parameter that it adapts, and its own are no experts.
    const auto is_wrapped = [&](const ParameterSpec& each) {
      return each.name.starts_with(module + ".base_layer.");
    };
    while (std::ranges::any_of(specs, is_wrapped)) module += ".base_layer";
    if (name.starts_with(module + ".")) by_module[module].push_back(parameter);
  }
  std::vector<ExpertModule> modules;
  for (const auto& [name, parameters] : by_module) {
    const auto stack = std::ranges::find_if(parameters, [&, &module = name](int each) {
      return specs[each].shape.size() > 2 && child_holding(module, specs[each].name).empty();
    });
    modules.push_back(stack != parameters.end()
                          ? stacked_module(specs, name, parameters, specs[*stack])
                          : listed_module(specs, name, parameters));
  }
  return modules;
}

}  // namespace aliquot
