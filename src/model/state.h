// What `save` and `load` exchange with the language that the model is written in.
#pragma once

#include "model/parameter_table.h"

namespace aliquot {

/// With a number, the name of a tensor that an optimizer trains and the model does not have.
inline constexpr const char* kOutsideModel = "(optimizer).";

struct OptimizerState {
  OptimizerSpec spec;
  /// The groups' settings, and whatever else belongs to no parameter.
  Document settings = {};
  /// An unfused optimizer's state, for each parameter of its groups in turn. Whole at the rank that
  /// owns the parameter; elsewhere it is not saved, and of its tensors only scalars are loaded.
  std::vector<Document> states = {};
};

/// Where the model's frozen parameters may have come from, by their names. See [Note: a base].
struct BaseHints {
  std::string path;
  std::map<std::string, FileTensor> found = {};
  /// Computes a parameter from several of the files' tensors.
  std::map<std::string, std::function<at::Tensor()>> made = {};
  /// Those that the program is trusted to build again, as it does quantised ones.
  std::set<std::string> rebuilt = {};
};

struct TrainingState {
  /// The dense tensors of the model's state_dict, parameters as themselves.
  NamedTensors entries;
  /// The state_dict's other entries.
  Document modules = {};
  /// What `merge` needs for a Hugging Face folder.
  Document hub = {};
  std::vector<OptimizerState> optimizers = {};
  /// The user's own values, which each rank has apart.
  Document extra = {};
  /// This rank's generators, other than torch's.
  Document random = {};

  /// For saving: why this rank's state could not be put in this form, so that all ranks raise it.
  std::string problem = {};
  /// For saving. All ranks have one, or none does.
  std::optional<BaseHints> base = std::nullopt;
  /// For loading: names whose module may take a tensor of any shape, or one where it now has none.
  std::set<std::string> open = {};
  /// For loading: is given what was read before anything changes, and may throw to refuse it.
  std::function<void(const TrainingState&)> review = nullptr;
};

/// One tensor of a state_dict.
struct StateEntry : Manifest::Entry {
  at::Tensor tensor;
  /// The parameter's index, or -1 for a buffer.
  int index = -1;
};

/// Each tensor of `entries` once, under all its names.
std::vector<StateEntry> group_entries(const NamedTensors& entries, const ParameterTable& table);

/// Throws if `tensor`, which is not a prepared parameter, is a parameter all the same.
void refuse_late_parameter(const std::string& name, const at::Tensor& tensor);

/// Names what does not fit between a model and a file.
struct Misfits {
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> misshapen;

  /// Adds `entry` to `misshapen` if it cannot take values of type `saved`.
  void compare(const StateEntry& entry, const TensorType& saved);
  /// Unless all fits, throws with a line for each kind between `heading` and `advice`.
  void require_none(const std::string& heading, const std::string& advice = "") const;
};

/// For a fingerprint: lines such as "buffer 'x' is Float[3]".
std::vector<std::string> describe_buffers(const NamedTensors& buffers);

/// The part of `tensor` that is left where `buffer`, of the same shape, is expanded.
at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& buffer);

/// Copies `value` into `buffer`, even an expanded or inference tensor. A buffer that is a view of a
/// weight is left alone.
void write_buffer(const at::Tensor& buffer, const at::Tensor& value);

}  // namespace aliquot
