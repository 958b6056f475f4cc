#pragma once

#include "dispatch/layer.h"
#include "report/recorder.h"

namespace aliquot {

/// While the result lives, the program's operators on all intercepted threads are timed for
/// `recorder`. Each is put down to the module of the last weight of `params` that was used, and in
/// backward to the module that made its node. `names` are by parameter.
std::shared_ptr<void> time_operators(const ShardedParams& params,
                                     std::vector<std::vector<std::string>> names,
                                     std::shared_ptr<Recorder> recorder);

}  // namespace aliquot
