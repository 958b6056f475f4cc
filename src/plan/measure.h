// Times this machine.
#pragma once

#include "plan/hardware.h"

namespace aliquot {

/// The accelerator, if there is one.
at::Device device_here();
/// 1 for a CPU.
int count_devices(at::Device device);

/// The seconds that a task takes while a host's other ranks do the same. Each of them calls
/// `make_task` on a thread of its own, and has its share of the cores.
using Task = std::function<void()>;
double time_on_ranks(const Hardware& hardware, const std::function<Task()>& make_task);

/// The figures that one machine can show. Those of a disk only with a `folder`.
Cluster measure_here(const Hardware& hardware, const std::optional<std::string>& folder);

}  // namespace aliquot
