#pragma once

#include <unordered_map>

#include "internals/tensors.h"
#include "model/spec.h"

namespace aliquot {

/// Numbers a model's parameters, alike on every rank and with tied ones counted once. The rest of
/// the engine knows a parameter by that index, which is also its place in each vector here.
class ParameterTable {
 public:
  ParameterTable() = default;
  explicit ParameterTable(const NamedTensors& parameters);

  int size() const { return static_cast<int>(tensors.size()); }
  std::optional<int> find(const at::Tensor& tensor) const;
  /// Throws if the tensor is not in the table.
  int index_of(const at::Tensor& tensor) const;
  /// Throws, suggesting the nearest name, if no parameter has this one.
  int index_of(const std::string& name) const;
  std::vector<int> indices_of(const std::vector<at::Tensor>& parameters) const;
  /// The parameters of each of the optimizer's groups in turn.
  std::vector<int> indices_of(const OptimizerSpec& optimizer) const;
  std::vector<ParameterGroup> groups_of(const OptimizerSpec& optimizer) const;

  /// The user's objects.
  std::vector<at::Tensor> tensors;
  /// A tied parameter has several.
  std::vector<std::vector<std::string>> names;
  /// Whether `keep_fp32` names the parameter, or it is an fp32 one of a model that mixes dtypes.
  std::vector<bool> kept_fp32;
  /// Whether an optimizer has, or has had, the parameter.
  std::vector<bool> optimized;
  /// Whether a step has changed the parameter, in this job or the one that it resumes.
  std::vector<bool> stepped;

 private:
  std::unordered_map<TensorId, int> by_tensor_;
  std::map<std::string, int> by_name_;
};

}  // namespace aliquot
