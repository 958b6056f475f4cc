// A c10d back end with NCCL's ordering, whose bytes move over Gloo.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace late {

/// Adds one for the device to `group`, whose CPU back end nothing else may use from then on.
void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group);

}  // namespace late
