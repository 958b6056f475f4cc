#include "engine/lean_options.h"

namespace aliquot {

OptimizerTraits traits_of(const OptimizerSpec& optimizer) {
  OptimizerTraits traits{.name = optimizer.name,
                         .unfused = optimizer.foreign_step != nullptr,
                         .couples_parameters = optimizer.lending != Lending::kOwned};
  for (const GroupSpec& group : optimizer.groups) {
    traits.is_lamb |= group.settings.algorithm == Algorithm::kLamb;
    traits.is_plain_adam &= !traits.unfused && group.settings.rule() == Rule::kAdam;
  }
  return traits;
}

void check_lean_optimizer(const OptimizerSpec& optimizer, const Options& options) {
  check_compatibility(options, {.optimizer = traits_of(optimizer)});
}

}  // namespace aliquot
