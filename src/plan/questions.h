// The entry point that the C++ and Python interfaces of `plan` share.
#pragma once

#include "plan/model_trace.h"

namespace aliquot {

/// Plans for a model written in either language. Throws OptionError.
Plan plan_model(const ModelSource& source, const Cluster& cluster, const PlanOptions& options);

/// Models of one kind, in all sizes.
struct ModelFamily {
  std::function<ModelSource(int64_t parameters)> of_size;
  /// No more than what the model state takes for each parameter. 0 if all of them are trained.
  double least_bytes = 0;
};

/// Plans for the family's largest model on which some layout fits. Throws OptionError.
Plan plan_largest_of(const ModelFamily& family, const Cluster& cluster, const PlanOptions& options);

}  // namespace aliquot
