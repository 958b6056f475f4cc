// Aliquot::nccl compiles this into the user's program, as it needs CUDA's headers and
// libtorch_cuda, which the engine does without.

// Some of torch's classes have members that exist only without NDEBUG, and torch was built with it.
#ifndef NDEBUG
#define NDEBUG
#endif

#include <aliquot/backend.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace {

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const aliquot::BackendSettings& settings) {
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = settings.timeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.ranks.begin(), settings.ranks.end());
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      settings.store, settings.rank, static_cast<int>(settings.ranks.size()), options);
}

[[maybe_unused]] const bool kRegistered =
    (aliquot::register_backend(c10::kCUDA, make_nccl_backend), true);

}  // namespace
