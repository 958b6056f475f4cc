// The entry point that the C++ and Python interfaces of `plan` share.
#pragma once

#include "plan/model_trace.h"

namespace aliquot {

/// Plans for a model written in either language. Throws OptionError.
Plan plan_model(const ModelSource& source, const Cluster& cluster, const PlanOptions& options);

}  // namespace aliquot
