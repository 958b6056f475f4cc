// The back ends that a C++ program gives to `register_backend`.
#include <c10/core/DeviceGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "aliquot/backend.h"
#include "comm/group.h"

namespace aliquot {
namespace {

std::map<c10::DeviceType, BackendFactory>& backend_factories() {
  static std::map<c10::DeviceType, BackendFactory> factories;
  return factories;
}

}  // namespace

void register_backend(c10::DeviceType type, BackendFactory factory) {
  backend_factories()[type] = std::move(factory);
}

BackendMaker registered_backend(const StorePtr& store, int job_rank, at::Device device) {
  if (!backend_factories().contains(device.type())) {
    fail<OptionError>("several ranks on ", device.type(), " need a back end; ",
                      device.is_cuda() ? "use find_package(Aliquot REQUIRED COMPONENTS nccl), and "
                                         "link the program to Aliquot::nccl"
                                       : "call aliquot::register_backend first");
  }
  return [=](const std::vector<int>& ranks, Seconds timeout) {
    static std::map<std::vector<int>, int> made;
    const std::string name = concat("aliquot-", name_of_ranks(ranks), "-", made[ranks]++);
    const c10::DeviceGuard guard(device);
    return to_shared(backend_factories().at(device.type())(
        {c10::make_intrusive<c10d::PrefixStore>(
             name, c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get())),
         name, ranks, rank_among(ranks, job_rank), device,
         std::chrono::duration_cast<std::chrono::milliseconds>(timeout)}));
  };
}

}  // namespace aliquot
