#include "comm/chunked_transport.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "comm/outboxes.h"
#include "memory/meter.h"
#include "memory/phase.h"
#include "solver/memory.h"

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

ChunkedTransport::ChunkedTransport(Mesh& mesh, const Job& job, const Communicator& communicator,
                                   at::Device device)
    : alarm_(communicator.sequencer().alarm()),
      device_(device),
      capacity_(chunk_capacity(!device.is_cpu())) {
  const int size = communicator.size();
  const int64_t chunk_bytes = capacity_ + kSpareBytes;
  if (mesh.may_share_memory(communicator)) {
    const int64_t bytes = Outboxes::bytes_needed(size, chunk_bytes);
    const SharedMemory::Attempt attempt = communicator.share_memory(bytes, "prepare()");
    if (attempt.memory) {
      transport_ = make_shared_memory_transport(attempt.memory, communicator.rank(), size,
                                                chunk_bytes, alarm_);
      shares_memory_ = true;
      buffer_bytes_ = bytes / size;
      return;
    }
    if (communicator.rank() == 0) {
      notice(concat("too little shared memory (", attempt.obstacle, "); using c10d"));
    }
  }
  buffer_bytes_ = 2 * chunk_bytes;
  const at::Tensor both = allocate({at::kByte, {buffer_bytes_}});
  transport_ = make_c10d_transport(mesh.backend(job, communicator), both.narrow(0, 0, chunk_bytes),
                                   both.narrow(0, chunk_bytes, chunk_bytes), alarm_,
                                   communicator.job_ranks());
  const int64_t shared_bytes = mesh.set_hosts(communicator, *transport_, chunk_bytes);
  shares_memory_ = shared_bytes > 0;
  buffer_bytes_ += shared_bytes;
  if (!device.is_cpu()) stream_ = new_stream(device, Priority::kHigh);
}

void ChunkedTransport::run(const std::function<void()>& body) const {
  const Phase phase(Lane::kTransfers, Activity::kTransfer, "exchange");
  run_on_worker(device_, stream_, [&] {
    const at::AutoDispatchBelowADInplaceOrView plain;
    body();
    await(StreamPoint(device_), alarm_);
  });
}

at::Tensor ChunkedTransport::allocate(const TensorHeader& header) const {
  const Meter::Ceiling unlimited;
  const Meter::Enforced counted_for_the_pass(&unlimited);
  return at::empty(header.sizes, at::TensorOptions(header.type).device(device_));
}

void ChunkedTransport::record_use(const at::Tensor& tensor) const {
  if (device_.is_cpu() || tensor.numel() == 0) return;
  record_stream(current_stream(device_), tensor.storage());
}

at::Tensor ChunkedTransport::bytes(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.resolve_conj().resolve_neg().contiguous();
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

}  // namespace aliquot
