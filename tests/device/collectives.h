// A c10d back end with NCCL's ordering, whose bytes move over Gloo. As with NCCL, a collective
// waits for all its ranks, even those that send nothing, and any two ranks must launch the
// collectives that they share in one order, whichever communicators those are on. A
// device runs them one at a time, so an order that deadlocks under that rule does so here.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace late {

/// Adds one for the device to `group`, whose CPU back end nothing else may use from then on.
/// `ranks` are its ranks' numbers in the job. With an `index` of -1, it binds to the first device
/// that it is used on.
void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, std::vector<int64_t> ranks,
                 int64_t index);

/// Gives the C++ interface such back ends.
void register_with_aliquot();

/// Those that have been neither shut down, aborted nor destroyed.
int64_t open_backends();

}  // namespace late
