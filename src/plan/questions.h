// The questions that a plan answers.
#pragma once

#include "plan/sketch.h"

namespace aliquot {

/// As `plan`, for a model of either language.
Plan plan_model(const ModelSource& source, const Cluster& cluster, const PlanOptions& options);

}  // namespace aliquot
