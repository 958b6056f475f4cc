#include "api/cpp_job.h"

#include <c10/core/DeviceGuard.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "aliquot/backend.h"
#include "checkpoint/saving.h"

namespace aliquot {
namespace {

std::map<c10::DeviceType, BackendFactory>& backend_factories() {
  static std::map<c10::DeviceType, BackendFactory> factories;
  return factories;
}

const Job& connect_once(const Config& config) {
  static const Job* const kJob = [&] {
    const Launch launch = read_launch();
    const Seconds timeout(config.timeout);
    auto* job = new Job{nullptr, open_store(launch, timeout), nullptr};
    job->group =
        &Group::connect(job->store, launch.rank, launch.size, config.shared_memory, timeout);
    std::atexit([] {
      Group::leave_all(std::nullopt);
      Saving::wait_for_all();
    });
    return job;
  }();
  return *kJob;
}

}  // namespace

void register_backend(c10::DeviceType type, BackendFactory factory) {
  backend_factories()[type] = std::move(factory);
}

Job join_job(const Config& config, at::Device device) {
  Job job = connect_once(config);
  if (device.is_cpu() || job.group->size() == 1) return job;
  if (!backend_factories().contains(device.type())) {
    fail<OptionError>("several ranks on ", device.type(), " need a back end; ",
                      device.is_cuda() ? "use find_package(Aliquot REQUIRED COMPONENTS nccl), and "
                                         "link the program to Aliquot::nccl"
                                       : "call aliquot::register_backend first");
  }
  job.device_backend = [store = job.store, own = job.group->rank(), device](
                           const std::vector<int>& ranks, Seconds timeout) {
    static std::map<std::vector<int>, int> made;
    const std::string name = concat("aliquot-", name_of_ranks(ranks), "-", made[ranks]++);
    const c10::DeviceGuard guard(device);
    return to_shared(backend_factories().at(device.type())(
        {c10::make_intrusive<c10d::PrefixStore>(
             name, c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get())),
         name, ranks, rank_among(ranks, own), device,
         std::chrono::duration_cast<std::chrono::milliseconds>(timeout)}));
  };
  return job;
}

}  // namespace aliquot
