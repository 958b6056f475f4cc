#include "comm/carrier.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/sizes.h"
#include "comm/outboxes.h"
#include "internals/streams.h"
#include "memory/meter.h"
#include "memory/phase.h"
#include "solver/memory.h"

namespace aliquot {

void keep_to_this_thread() {
#ifdef _OPENMP
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
#endif
}

void await(const StreamPoint& point, const Alarm& alarm) {
  constexpr auto kSpinning = std::chrono::microseconds(200);
  const auto start = Clock::now();
  for (; !point.reached(); alarm.check()) {
    if (Clock::now() - start > kSpinning) std::this_thread::sleep_for(kSpinning / 4);
  }
}

int64_t Cargo::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(type));
}

Carrier::Carrier(const Channel& channel, at::Device device, bool may_share,
                 const std::function<BackendPtr()>& backend,
                 const std::function<int64_t(Wire&, int64_t)>& span)
    : alarm_(channel.sequencer().alarm()),
      device_(device),
      capacity_(carrier_bytes(!device.is_cpu())) {
  const int size = channel.size();
  const int64_t room = capacity_ + kSpareBytes;
  if (may_share) {
    const int64_t bytes = Outboxes::bytes_needed(size, room);
    const Segment::Attempt attempt = channel.share_memory(bytes, "prepare()");
    if (attempt.segment) {
      wire_ = make_shared_wire(attempt.segment, channel.rank(), size, room, alarm_);
      shares_memory_ = true;
      buffer_bytes_ = bytes / size;
      return;
    }
    if (channel.rank() == 0) {
      notice(concat("too little shared memory (", attempt.obstacle, "); using c10d"));
    }
  }
  buffer_bytes_ = 2 * room;
  const at::Tensor both = allocate({at::kByte, {buffer_bytes_}});
  wire_ = make_c10d_wire(backend(), both.narrow(0, 0, room), both.narrow(0, room, room), alarm_,
                         channel.job_ranks());
  const int64_t shared_bytes = span(*wire_, room);
  shares_memory_ = shared_bytes > 0;
  buffer_bytes_ += shared_bytes;
  if (!device.is_cpu()) {
    stream_ = new_stream(device, Priority::kHigh);
  }
}

void Carrier::run(const std::function<void()>& body) const try {
  const Phase phase(Lane::kTransfers, Activity::kTransfer, "exchange");
  keep_to_this_thread();
  make_current(device_);
  const c10::OptionalStreamGuard stream(stream_);
  const at::AutoDispatchBelowADInplaceOrView plain;
  body();
  await(StreamPoint(device_), alarm_);
} catch (const c10::Error& error) {
  fail(error.what_without_backtrace());
}

at::Tensor Carrier::allocate(const Cargo& cargo) const {
  const Meter::Charged for_the_pass;
  return at::empty(cargo.sizes, at::TensorOptions(cargo.type).device(device_));
}

void Carrier::hand_over(const at::Tensor& tensor) const {
  if (device_.is_cpu() || tensor.numel() == 0) return;
  lend_to(current_stream(device_), tensor.storage());
}

at::Tensor Carrier::bytes(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.resolve_conj().resolve_neg().contiguous();
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

}  // namespace aliquot
