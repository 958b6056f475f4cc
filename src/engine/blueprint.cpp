#include "engine/blueprint.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <map>

#include "base/error.h"
#include "config/declaration.h"
#include "init/deferred.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/tiers.h"
#include "model/state.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

/// Not TORCH_VERSION, since one build of the engine may serve several patch releases.
std::string loaded_torch_version() {
  const uint64_t version = aoti_torch_abi_version();
  return concat(version >> 56, ".", (version >> 48) & 0xff, ".", (version >> 40) & 0xff);
}

/// `first` is null if all parameters are to be moved to one device.
void check_parameter(const NamedTensor& named, const NamedTensor* first) {
  const at::Tensor& tensor = named.tensor;
  const auto refuse = [&](const auto&... why) {
    fail<OptionError>("parameter '", named.name, "' ", why...);
  };
  if (tensor.is_meta()) {
    refuse(
        "is on the meta device and has no values; build the model under "
        "aliquot.empty_weights() instead");
  }
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested() ||
      tensor.key_set().has(c10::DispatchKey::Python) || tensor.is_conj() || tensor.is_neg()) {
    refuse(
        "is sparse, quantized, distributed or another special kind of tensor; only plain dense "
        "tensors can be sharded, and subclasses that wrap them if they are frozen and not "
        "distributed");
  }
  if (tensor.is_inference()) refuse("was made under inference_mode; build the model outside it");
  if (!tensor.is_leaf()) refuse("is computed from other tensors; only leaves can be trained");
  if (first != nullptr && tensor.device() != first->tensor.device()) {
    refuse("is on ", tensor.device(), " but '", first->name, "' is on ", first->tensor.device(),
           "; pass device=, or move the whole model to this rank's device");
  }
  if (const auto tag = find_tag(tensor); tag && !tag->owner.expired()) {
    refuse(
        "already belongs to a prepared model; prepare models that share parameters together, in "
        "one ModuleList, and each model only once");
  }
}

/// Two parameters over the same memory train as one in PyTorch, and would come apart here.
void refuse_overlaps(const Blueprint& blueprint) {
  // A deferred or sharded tensor has no address, so its place is counted within its storage.
  using Place = std::pair<StorageId, uintptr_t>;
  std::multimap<Place, size_t> by_start;
  for (size_t i = 0; i < blueprint.table.tensors.size(); ++i) {
    const at::Tensor& tensor = blueprint.table.tensors[i];
    if (tensor.numel() == 0) continue;
    by_start.emplace(is_deferred(tensor) || find_tag(tensor)
                         ? Place(storage_id(tensor), tensor.storage_offset() * tensor.itemsize())
                         : Place(nullptr, reinterpret_cast<uintptr_t>(tensor.const_data_ptr())),
                     i);
  }
  Place end;
  size_t previous = 0;
  for (const auto& [start, index] : by_start) {
    const at::Tensor& tensor = blueprint.table.tensors[index];
    if (start < end) {
      fail<OptionError>("parameters '", blueprint.specs[previous].name, "' and '",
                        blueprint.specs[index].name,
                        "' are two objects that share memory; tie them by using one Parameter in "
                        "both places, or clone one");
    }
    // Strided tensors may interleave without touching.
    end = {start.first,
           start.second + (tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : 1)};
    previous = index;
  }
}

at::ScalarType compute_type(at::ScalarType own, std::optional<Format> precision) {
  if (!precision || (own == at::kDouble && precision == Format::kF32)) return own;
  if (own != at::kDouble && format_of(own) == Format::kOther) return own;
  return dtype_of(*precision);
}

/// Checks the other options against the precision that the model came in, too.
void adopt_precision(Config& config, Format precision) {
  config.precision = precision;
  config.given.precision = precision_name(precision);
  try {
    check_compatibility(config.given);
  } catch (const OptionError& error) {
    fail<OptionError>("the model has ", config.given.precision, " parameters, and ", error.what());
  }
}

/// Gives each parameter its compute type. Packed codes are stored and moved as they are, like
/// integers. The fp32 layers of a model that has half-precision ones were made so on purpose.
void choose_types(Blueprint& blueprint, const ModelSpec& model) {
  const std::optional<Format> precision = blueprint.config.precision;
  const auto is_packed = [&](size_t i) { return model.packed.contains(blueprint.specs[i].name); };
  std::vector<bool>& kept_fp32 = blueprint.table.kept_fp32;
  bool came_in_half = false;
  for (size_t i = 0; i < blueprint.specs.size(); ++i) {
    came_in_half |= !is_packed(i) && is_half(format_of(blueprint.table.tensors[i].scalar_type()));
  }
  Format narrowest = precision.value_or(Format::kF32);
  for (size_t i = 0; i < blueprint.specs.size(); ++i) {
    const at::ScalarType own = blueprint.table.tensors[i].scalar_type();
    if (came_in_half && own == at::kFloat && precision != Format::kF32) kept_fp32[i] = true;
    const at::ScalarType type =
        is_packed(i) ? own : compute_type(own, kept_fp32[i] ? Format::kF32 : precision);
    ParameterSpec& spec = blueprint.specs[i];
    spec.type = static_cast<int>(type);
    spec.format = is_packed(i) ? Format::kOther : format_of(type);
    spec.element_bytes = static_cast<int64_t>(c10::elementSize(type));
    blueprint.mixed = blueprint.mixed || is_half(spec.format) || type != own;
    if (is_half(spec.format) && narrowest != Format::kF16) narrowest = spec.format;
  }
  if (narrowest != precision) adopt_precision(blueprint.config, narrowest);
}

void add_parameters(Blueprint& blueprint, const ModelSpec& model, const ParameterTable& prepared) {
  const Config& config = blueprint.config;
  for (const NamedTensor& named : model.parameters) {
    const int index = blueprint.table.index_of(named.tensor);
    if (index == std::ssize(blueprint.specs)) {
      if (!prepared.find(named.tensor))
        check_parameter(named, config.moves_model ? nullptr : &model.parameters.front());
      blueprint.specs.push_back({named.name, named.tensor.sizes().vec()});
    } else {
      blueprint.fingerprint.push_back(
          concat("parameter '", named.name, "' is tied to '", blueprint.specs[index].name, "'"));
    }
    for (const std::string& kept : config.keep_fp32) {
      if (lies_under(named.name, kept)) blueprint.table.kept_fp32[index] = true;
    }
  }
  choose_types(blueprint, model);
  for (size_t i = 0; i < blueprint.specs.size(); ++i) {
    const at::Tensor& tensor = blueprint.table.tensors[i];
    ParameterSpec& spec = blueprint.specs[i];
    spec.trainable =
        tensor.requires_grad() && (!model.optimizers.empty() || model.hints.with_masters);
    blueprint.device = model.device.value_or(tensor.device());
    blueprint.fingerprint.push_back(
        concat(tensor.requires_grad() ? "" : "frozen ", "parameter '", spec.name, "' is ",
               tensor.scalar_type(), tensor.sizes(),
               tensor.is_contiguous() ? "" : concat(" with strides ", tensor.strides()), " on ",
               blueprint.device.type()));
  }
}

void add_optimizers(Blueprint& blueprint, const ModelSpec& model) {
  constexpr int kUnfusedMoments = 2;
  for (const OptimizerSpec& optimizer : model.optimizers) {
    blueprint.fingerprint.push_back(
        concat("the optimizer is ", optimizer.name,
               optimizer.materialization == Materialization::kWhole ? ", run whole" : ""));
    blueprint.unfused = blueprint.unfused || optimizer.unfused_step;
    blueprint.can_offload = blueprint.can_offload && traits_of(optimizer).can_offload;
    for (const GroupSpec& group : optimizer.groups) {
      blueprint.moments =
          std::max(blueprint.moments,
                   optimizer.unfused_step ? kUnfusedMoments : moment_count(group.settings.rule()));
      for (const at::Tensor& tensor : group.parameters) {
        const std::optional<int> index = blueprint.table.find(tensor);
        if (!index) {
          fail<OptionError>("the optimizer has a tensor of shape ", tensor.sizes(),
                            " that is not a parameter of the model; make the optimizer from this "
                            "model's parameters, or prepare a ModuleList that holds all it trains");
        }
        if (blueprint.table.optimized[*index]) {
          fail<OptionError>("parameter '", blueprint.specs[*index].name,
                            "' is given to the optimizers more than once; give it once");
        }
        blueprint.table.optimized[*index] = true;
      }
    }
  }
}

}  // namespace

Blueprint make_blueprint(const ModelSpec& model, const Options& options,
                         const ParameterTable& prepared) {
  Blueprint blueprint{resolve(options), ParameterTable(model.parameters)};
  const Config& config = blueprint.config;
  const auto names = c10::fmap(model.parameters, [](const NamedTensor& each) { return each.name; });
  if (prepared.size() == 0) require_matches("keep_fp32", config.keep_fp32, names);
  require_matches("cuts", config.pipeline.cuts, names);
  chosen_kernels();  // Throws for a bad ALIQUOT_KERNELS, before anything has changed.
  blueprint.fingerprint = fingerprint_of(options);
  blueprint.fingerprint.push_back(concat("the version of torch is ", loaded_torch_version()));
  add_parameters(blueprint, model, prepared);
  refuse_overlaps(blueprint);
  if (config.experts) add_experts(blueprint, model);
  add_optimizers(blueprint, model);
  const bool host_tier = has_host_tier(blueprint.device);
  ModelTraits traits{model.example != nullptr, host_tier, std::ssize(model.optimizers)};
  check_compatibility(options, traits);
  for (const OptimizerSpec& optimizer : model.optimizers) {
    traits.optimizer = traits_of(optimizer);
    check_compatibility(options, traits);
  }
  blueprint.fingerprint.emplace_back(host_tier ? "there is a host tier" : "there is no host tier");
  std::ranges::move(describe_buffers(model.buffers), std::back_inserter(blueprint.fingerprint));
  return blueprint;
}

void add_experts(Blueprint& blueprint, const ModelSpec& model) {
  const Config& config = blueprint.config;
  blueprint.experts =
      find_experts(blueprint.specs, config.expert_modules, model.tensor_hints.own_experts);
  if (blueprint.experts.empty() && config.experts > 1) {
    fail<OptionError>(
        "experts=", *config.experts,
        " would divide nothing, as the model has no module called \"experts\"; "
        "give expert_modules a pattern, such as *.moe.ffns, for those that hold them");
  }
  for (size_t i = 0; i < blueprint.specs.size(); ++i) {
    const ParameterSpec& spec = blueprint.specs[i];
    if (spec.expert.count == 0) continue;
    if (spec.expert.is_stacked() && !blueprint.table.tensors[i].is_contiguous())
      fail<OptionError>("experts= cannot divide '", spec.name,
                        "', which is not contiguous; make it so before prepare");
  }
}

OptimizerTraits traits_of(const OptimizerSpec& optimizer) {
  OptimizerTraits traits{
      .name = optimizer.name,
      .unfused = optimizer.unfused_step != nullptr,
      .couples_parameters = optimizer.materialization != Materialization::kOwned,
      .can_offload = !optimizer.unfused_step || optimizer.paging != Paging::kNever};
  for (const GroupSpec& group : optimizer.groups) {
    traits.is_lamb |= group.settings.algorithm == Algorithm::kLamb;
    traits.is_plain_adam &= !traits.unfused && group.settings.rule() == Rule::kAdam;
  }
  return traits;
}

}  // namespace aliquot
