#pragma once

#include "comm/mesh.h"
#include "config/config.h"

namespace aliquot {

/// Collective. The ranks that the launcher has started, for a model on `device`.
Job join_job(const Config& config, at::Device device);

}  // namespace aliquot
