#include "state_dict/matching.h"

#include "base/error.h"

namespace aliquot {
namespace {

/// libtorch's optimizers keep the state of Python's that have the same names.
std::string bare_name(const Manifest::Optimizer& optimizer) {
  const size_t colons = optimizer.name.rfind("::");
  return colons == std::string::npos ? optimizer.name : optimizer.name.substr(colons + 2);
}

std::string names_of(const std::vector<Manifest::Optimizer>& optimizers) {
  return optimizers.empty() ? "no optimizer" : join_words(c10::fmap(optimizers, bare_name), "and");
}

/// Those of `names` that `others` lacks.
std::vector<std::string> difference(std::vector<std::string> names,
                                    const std::vector<std::string>& others) {
  const std::set<std::string> known(others.begin(), others.end());
  std::erase_if(names, [&](const std::string& name) { return known.contains(name); });
  return names;
}

}  // namespace

std::vector<const Manifest::Entry*> match_model(const Reader& reader,
                                                const std::vector<StateEntry>& entries,
                                                const std::set<std::string>& open) {
  std::map<std::string, const Manifest::Entry*> by_name;
  for (const Manifest::Entry& saved : reader.manifest().model) {
    for (const std::string& name : saved.names) by_name[name] = &saved;
  }
  Misfits misfits;
  std::vector<const Manifest::Entry*> matches;
  for (const StateEntry& entry : entries) {
    const Manifest::Entry*& match = matches.emplace_back();
    for (const std::string& name : entry.names) {
      const auto found = by_name.extract(name);
      if (!found) {
        misfits.missing.push_back(name);
      } else if (match != nullptr && match != found.mapped()) {
        misfits.misshapen.push_back(
            concat(name, " (tied to ", entry.names.front(), " in the model, and not in the file)"));
      } else {
        match = found.mapped();
      }
    }
    if (match != nullptr && !open.contains(entry.names.front()))
      misfits.compare(entry, reader.type(match->key()));
  }
  for (const auto& [name, saved] : by_name) {
    // What only an optimizer had is for `match_optimizers` to miss.
    if (name.starts_with(kOutsideModel)) continue;
    if (saved->parameter || !open.contains(name)) misfits.extra.push_back(name);
  }
  misfits.require_none(reader.path().string() + " is of another model:");
  return matches;
}

void match_optimizers(const Reader& reader, const std::vector<Manifest::Optimizer>& optimizers) {
  const std::vector<Manifest::Optimizer>& saved = reader.manifest().optimizers;
  const auto refuse = [&](const auto&... why) {
    fail(reader.path().string(), why...,
         "; make the optimizer as it was then, or pass none to load the weights alone");
  };
  if (names_of(saved) != names_of(optimizers) || saved.size() != optimizers.size()) {
    refuse(" was saved with ", names_of(saved), ", and is being loaded into ",
           names_of(optimizers));
  }
  for (size_t i = 0; i < saved.size(); ++i) {
    const auto& [name, groups] = optimizers[i];
    if (saved[i].groups.size() != groups.size()) {
      refuse(" has ", saved[i].groups.size(), " parameter groups for ", name, ", which now has ",
             groups.size());
    }
    for (size_t group = 0; group < groups.size(); ++group) {
      const auto lost = difference(saved[i].groups[group], groups[group]);
      const auto gained = difference(groups[group], saved[i].groups[group]);
      if (lost.empty() && gained.empty()) continue;
      refuse(" has other parameters in group ", group, " of ", name, ": the group now ",
             lost.empty() ? "also has " + list_some(gained) : "lacks " + list_some(lost));
    }
  }
}

}  // namespace aliquot
