#include "model/parameter_table.h"

#include "base/error.h"

namespace aliquot {

ParameterTable::ParameterTable(const NamedTensors& parameters) {
  for (const auto& [name, tensor] : parameters) {
    const auto [entry, fresh] = by_tensor_.try_emplace(tensor_id(tensor), size());
    if (fresh) {
      tensors.push_back(tensor);
      names.emplace_back();
    }
    names[entry->second].push_back(name);
    by_name_[name] = entry->second;
  }
  kept_fp32 = optimized = stepped = std::vector<bool>(tensors.size());
}

std::optional<int> ParameterTable::find(const at::Tensor& tensor) const {
  const auto found = by_tensor_.find(tensor_id(tensor));
  return found == by_tensor_.end() ? std::nullopt : std::optional(found->second);
}

int ParameterTable::index_of(const at::Tensor& tensor) const {
  if (const std::optional<int> index = find(tensor)) return *index;
  fail("a tensor of shape ", tensor.sizes(),
       " was not a parameter of the model when it was prepared; add it before aliquot.prepare");
}

int ParameterTable::index_of(const std::string& name) const {
  if (const auto found = by_name_.find(name); found != by_name_.end()) return found->second;
  std::vector<std::string> known{""};
  for (const auto& entry : by_name_) known.push_back(entry.first);
  fail("the model has no parameter '", name, "'; the nearest is '", nearest(name, known), "'");
}

std::vector<int> ParameterTable::indices_of(const std::vector<at::Tensor>& parameters) const {
  return c10::fmap(parameters, [&](const at::Tensor& tensor) { return index_of(tensor); });
}

std::vector<int> ParameterTable::indices_of(const OptimizerSpec& optimizer) const {
  std::vector<int> indices;
  for (const GroupSpec& group : optimizer.groups) {
    for (const at::Tensor& tensor : group.parameters) indices.push_back(index_of(tensor));
  }
  return indices;
}

std::vector<ParameterGroup> ParameterTable::groups_of(const OptimizerSpec& optimizer) const {
  return c10::fmap(optimizer.groups, [&](const GroupSpec& group) {
    ParameterGroup settings = group.settings;
    settings.parameters = indices_of(group.parameters);
    return settings;
  });
}

}  // namespace aliquot
