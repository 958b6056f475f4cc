#include "comm/tensors.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/clock.h"
#include "memory/meter.h"

namespace aliquot {

void run_on_worker(at::Device device, const std::optional<c10::Stream>& stream,
                   const std::function<void()>& body) try {
#ifdef _OPENMP
  // A second pool of OpenMP threads would compete with the one that is computing.
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
#endif
  make_current(device);
  const c10::OptionalStreamGuard guard(stream);
  body();
} catch (const c10::Error& error) {
  fail(error.what_without_backtrace());
}

void await(const StreamPoint& point, const Alarm& alarm) {
  constexpr auto kSpinning = std::chrono::microseconds(200);
  const auto start = Clock::now();
  for (; !point.reached(); alarm.check()) {
    if (Clock::now() - start > kSpinning) std::this_thread::sleep_for(kSpinning / 4);
  }
}

int64_t TensorHeader::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(type));
}

at::Tensor TensorHeader::allocate(at::Device device) const {
  const Meter::Ceiling unlimited;
  const Meter::Enforced counted_for_the_pass(&unlimited);
  return at::empty(sizes, at::TensorOptions(type).device(device));
}

at::Tensor flat_bytes(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.resolve_conj().resolve_neg().contiguous();
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

}  // namespace aliquot
