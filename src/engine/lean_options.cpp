#include "engine/lean_options.h"

#include "base/error.h"

namespace aliquot {

void check_lean_options(const Options& options) {
  check_choice("moments", options.moments, {"fp32", "8bit"});
  if (options.moments == "8bit" && options.average_every) {
    fail<OptionError>(
        "moments=\"8bit\" cannot be averaged, as average_every= does for a checkpoint; use one of "
        "the two");
  }
  if (!options.update_in_backward) return;
  const std::array<std::pair<bool, const char*>, 8> obstacles{{
      {options.max_grad_norm.has_value(), "max_grad_norm="},
      {options.precision == "fp16", "precision=\"fp16\""},
      {options.stage < 2, "a stage below 2"},
      {options.pipeline > 1, "pipeline="},
      {options.tensor > 1, "tensor="},
      {options.shard_within.has_value(), "shard_within="},
      {options.average_every.has_value(), "average_every="},
      {options.staleness.has_value(), "staleness="},
  }};
  for (const auto& [set, name] : obstacles) {
    if (!set) continue;
    fail<OptionError>("update_in_backward applies each gradient as it is made, but ", name,
                      " needs all of them first; use one of the two");
  }
}

void check_lean_optimizer(const OptimizerSpec& optimizer, const Options& options) {
  for (const GroupSpec& group : optimizer.groups) {
    const bool adam = !optimizer.foreign_step && group.settings.rule() == Rule::kAdam;
    if (options.moments == "8bit" && !adam) {
      fail<OptionError>("moments=\"8bit\" cannot be used with this ", optimizer.name,
                        "; it takes torch's Adam or AdamW, without amsgrad or fp64");
    }
    if (options.update_in_backward &&
        (optimizer.foreign_step || group.settings.algorithm == Algorithm::kLamb)) {
      fail<OptionError>("update_in_backward cannot be used with ", optimizer.name,
                        ", which needs whole tensors; use torch's SGD, Adam or AdamW");
    }
  }
}

std::vector<std::string> lean_facts(const ModelSpec& model, const Options& options) {
  if (options.update_in_backward && model.optimizers.size() != 1) {
    fail<OptionError>("update_in_backward needs one optimizer, and there are ",
                      model.optimizers.size());
  }
  for (const OptimizerSpec& optimizer : model.optimizers) check_lean_optimizer(optimizer, options);
  return {"moments=" + options.moments,
          concat("update_in_backward=", std::boolalpha, options.update_in_backward)};
}

}  // namespace aliquot
