// A model and its optimizers as the engine sees them, whichever language they were written in.
#pragma once

#include <ATen/core/functional.h>

#include <functional>
#include <set>

#include "checkpoint/tensors.h"
#include "optim/settings.h"
#include "tensor/plan.h"

namespace aliquot {

/// Which ranks give an unfused optimizer a parameter's fp32 weight and gradient.
enum class Materialization : uint8_t {
  /// The parameter's owner does, and elsewhere it has no gradient. For code that is known to treat
  /// each parameter apart from the others.
  kOwned,
  /// The owner does, and the other ranks give placeholders. The caller traces the data flow, and
  /// calls `UnfusedOptimizer::broadcast` where a value crosses to another rank.
  kTraced,
  /// Every rank does, and the first rank's results are kept.
  kWhole,
};

/// When an unfused optimizer's caller pages in its offloaded tensors; see [Note: paging].
enum class Paging : uint8_t {
  /// It never does, so the optimizer cannot be offloaded.
  kNever,
  /// All of them for each call, as the code may read any without an operator.
  kByCall,
  /// A few at a time.
  kByUse,
};

struct GroupSpec {
  ParameterGroup settings;
  std::vector<at::Tensor> parameters;
};

/// A snapshot of an optimizer's parameter groups. An optimizer is fused if the engine has a kernel
/// for its algorithm, and unfused if its own `step` must run.
struct OptimizerSpec {
  std::string name;
  /// Of an unfused optimizer's settings only `lr` is read.
  std::vector<GroupSpec> groups;
  /// An unfused optimizer's own step; empty for a fused one.
  std::function<void()> unfused_step = nullptr;
  Materialization materialization = Materialization::kOwned;
  /// A clause that tells the user why every rank runs the whole optimizer.
  std::string why_whole = {};
  Paging paging = Paging::kNever;
};

/// How the model's tensors correspond to those in the files of the `weights` option.
struct WeightHints {
  /// A tensor that is computed from the file's, as experts are stacked.
  struct Made {
    /// Has the result's dtype and shape.
    at::Tensor like;
    std::function<at::Tensor()> make;
  };

  /// The parameters and buffers, under their names in the state_dict.
  NamedTensors entries;
  /// From a name in the state_dict to the file's name, where they differ.
  std::map<std::string, std::string> renamed = {};
  /// By name in the state_dict.
  std::map<std::string, Made> made = {};
  /// Names in the state_dict that the file may lack.
  std::set<std::string> optional = {};
  /// Names in the file that `made` consumes or that may go unused.
  std::set<std::string> spent = {};
  /// Where the tensors lie, if the engine cannot find that out from the path.
  std::optional<WeightFiles> files = std::nullopt;
  /// Parameters of a reference model, which must be rounded as its trained twin's are: a master
  /// weight's ties round away from zero, and a frozen weight's to even.
  std::set<std::string> as_trained = {};
};

struct ModelSpec {
  /// A tied parameter appears under each of its names.
  NamedTensors parameters;
  /// The persistent buffers.
  NamedTensors buffers;
  std::vector<OptimizerSpec> optimizers;
  WeightHints hints = {};
  TensorHints tensor_hints = {};
  /// One micro-batch's forward pass, for a pipeline's cuts and a budget's plan. May be empty.
  std::function<at::Tensor()> example = nullptr;
  /// Where the model is to train, if that may not be where its parameters are; see select_device.
  std::optional<at::Device> device = std::nullopt;
  /// Names of frozen parameters whose elements may be packed codes, whatever their dtype says.
  std::set<std::string> packed = {};
  /// If the model is being sharded again: the names of the parameters whose optimizer has gone.
  std::set<std::string> without_moments = {};
};

}  // namespace aliquot
