// Measures this machine, for the "here" preset.
#pragma once

#include "plan/hardware.h"

namespace aliquot {

using Task = std::function<void()>;
/// The seconds that a task takes while a host's other ranks do the same. Each of them calls
/// `make_task` on a thread of its own, and has its share of the cores.
double time_on_ranks(const Hardware& hardware, const std::function<Task()>& make_task);

/// The figures that one machine can show. The disk is measured only if there is a `folder`.
Cluster measure_here(const Hardware& hardware, const std::optional<std::string>& folder);

}  // namespace aliquot
