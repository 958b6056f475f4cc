// What Python calls, as torch.ops.late: operators need no binding library.
#include <torch/library.h>

#include "allocators.h"
#include "collectives.h"
#include "fallback.h"
#include "generator.h"
#include "kernels.h"
#include "queues.h"

namespace late {

TORCH_LIBRARY(late, library) {
  library.def("adopt_cpu_kernels", &adopt_cpu_kernels);
  library.def("add_backend", &add_backend);
  library.def("register_with_aliquot", &register_with_aliquot);
  library.def("default_generator", [] { return default_generator(); });
  library.def("use_kernels", &use_kernels);
  library.def("set_capacity", &set_capacity);
  library.def("hold", &hold);
  library.def("set_delays", [](int64_t seed, int64_t microseconds) {
    set_delays(seed, std::chrono::microseconds(microseconds));
  });
  library.def("device_count", [] { return int64_t{device_count()}; });
  library.def("take_contexts", &take_contexts);
  library.def("open_backends", &open_backends);
  library.def("pinned_bytes", &pinned_bytes);
  library.def("take_races", &take_races);
  library.def("take_counts", [] {
    const Counts counts = take_counts();
    return std::vector<int64_t>(counts.begin(), counts.end());
  });
}

}  // namespace late
