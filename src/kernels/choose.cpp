#include "base/error.h"
#include "base/launch.h"
#include "kernels/kernels.h"

namespace aliquot {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> kSupported = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512::kKernels);
    }
    if (__builtin_cpu_supports("avx2")) found.push_back(&avx2::kKernels);
#endif
    found.push_back(&portable::kKernels);
    return found;
  }();
  return kSupported;
}

const Kernels* chosen_kernels() {
  static const Kernels* const kChosen = []() -> const Kernels* {
    const auto name = process_environment("ALIQUOT_KERNELS");
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) {
      if (!name || *name == kernels->name) return kernels;
      names.emplace_back(kernels->name);
    }
    names.emplace_back("aten");
    check_choice("ALIQUOT_KERNELS", *name, names);
    return nullptr;
  }();
  return kChosen;
}

}  // namespace aliquot
