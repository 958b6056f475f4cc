#include "model/state.h"

#include "base/error.h"
#include "internals/storage.h"

namespace aliquot {

std::vector<StateEntry> group_entries(const NamedTensors& entries, const ParameterTable& table) {
  std::vector<StateEntry> grouped;
  const ParameterTable distinct(entries);
  for (int i = 0; i < distinct.size(); ++i) {
    const at::Tensor& tensor = distinct.tensors[i];
    const std::optional<int> index = table.find(tensor);
    if (!index) refuse_late_parameter(distinct.names[i].front(), tensor);
    grouped.push_back({{distinct.names[i], index.has_value()}, tensor, index.value_or(-1)});
  }
  return grouped;
}

void refuse_late_parameter(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.is_leaf() || !tensor.requires_grad() || find_tag(tensor)) return;
  fail("parameter '", name,
       "' was added or replaced after aliquot.prepare, so the ranks have not trained it together; "
       "change the model before aliquot.prepare");
}

void Misfits::compare(const StateEntry& entry, const TensorType& saved) {
  const std::string& name = entry.names.front();
  const auto differs = [&](const auto& in_file, const auto& in_model) {
    misshapen.push_back(concat(name, " (", in_file, " in the file, ", in_model, " in the model)"));
  };
  const at::IntArrayRef shape = saved.shape;
  if (shape != entry.tensor.sizes()) return differs(shape, entry.tensor.sizes());
  // A cast between these kinds would take quantised values for plain ones, or drop a part.
  const auto kind = [](at::ScalarType type) {
    if (c10::isFloat8Type(type)) return 3;
    return c10::isComplexType(type) ? 2 : static_cast<int>(c10::isFloatingType(type));
  };
  const at::ScalarType type = scalar_type(saved.dtype, name);
  if (entry.parameter && kind(type) != kind(entry.tensor.scalar_type()))
    differs(saved.dtype, dtype_name(entry.tensor.scalar_type(), name));
}

void Misfits::require_none(const std::string& heading, const std::string& advice) const {
  if (missing.empty() && extra.empty() && misshapen.empty()) return;
  constexpr size_t kMostListed = 40;
  const auto line = [](const char* label, const std::vector<std::string>& names) {
    return names.empty() ? "" : concat("\n  ", label, ": ", list_some(names, kMostListed));
  };
  fail(heading, line("missing from the file", missing), line("extra in the file", extra),
       line("misshapen", misshapen), advice);
}

std::vector<std::string> describe_buffers(const NamedTensors& buffers) {
  return c10::fmap(buffers, [](const NamedTensor& each) {
    return concat("buffer '", each.name, "' is ", each.tensor.scalar_type(), each.tensor.sizes());
  });
}

at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& buffer) {
  // With a version counter of its own: a graph that has saved the buffer stays usable.
  at::Tensor distinct = tensor.variable_data();
  for (int64_t dim = 0; dim < buffer.dim(); ++dim) {
    if (buffer.stride(dim) == 0 && buffer.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct;
}

void write_buffer(const at::Tensor& buffer, const at::Tensor& value) {
  if (find_tag(buffer)) return;
  const at::Tensor target = distinct_elements(buffer, buffer);
  const at::Tensor source = distinct_elements(value, buffer);
  // It may have been made under inference_mode, and could not be written outside it.
  const c10::InferenceMode any_tensor;
  target.copy_(source);
}

}  // namespace aliquot
