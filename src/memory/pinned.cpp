#include "memory/pinned.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include "base/descriptor.h"
#include "base/home_process.h"
#include "internals/streams.h"
#include "io/direct_file.h"
#include "memory/mapping.h"

namespace aliquot {
namespace {

std::array<std::atomic<const PageLocker*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> lockers_by_type;

/// From the CUDA runtime that torch has loaded, so that it needs no CUDA to build. Null if torch
/// has none, as on ROCm.
template <class Function>
Function* cuda_function(const char* name) {
  static void* const kLibrary = ::dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return kLibrary != nullptr ? reinterpret_cast<Function*>(::dlsym(kLibrary, name)) : nullptr;
}

/// The runtime would report a failure again after the next launch.
void check_cuda(int status) {
  if (status == 0) return;
  cuda_function<int()>("cudaGetLastError")();
  fail(cuda_function<const char*(int)>("cudaGetErrorString")(status));
}

const PageLocker* page_locker(at::Device device) {
  if (!device.is_cuda()) return lockers_by_type.at(static_cast<size_t>(device.type()));
  constexpr unsigned kPortable = 1;
  static auto* const kRegister = cuda_function<int(void*, size_t, unsigned)>("cudaHostRegister");
  static constexpr PageLocker kCuda{
      [](void* data, size_t bytes) { check_cuda(kRegister(data, bytes, kPortable)); },
      [](void* data) { check_cuda(cuda_function<int(void*)>("cudaHostUnregister")(data)); }};
  return kRegister != nullptr ? &kCuda : nullptr;
}

/// Torch does not know these pages, so nothing else keeps them for the copies that are queued.
void unpin_pages(const PageLocker& locker, void* data, size_t bytes, at::Device device) {
  try {
    const c10::DeviceGuard guard(device);
    synchronize_all_streams(device);
    locker.unlock(data);
    unmap_pages(data, bytes);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device's next call says it
  }
}

at::Tensor pin_pages(const Ledger& ledger, int64_t bytes, at::Device device) try {
  const c10::InferenceMode ordinary(false);
  const c10::DeviceGuard guard(device);
  const PageLocker* locker = page_locker(device);
  if (locker == nullptr || bytes == 0) {
    return at::zeros({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
  }
  void* data = map_pages(bytes);
  if (data == nullptr) fail(system_message());
  // A fork copies pinned pages at once, or leaves the device with the child's.
  ::madvise(data, bytes, MADV_WIPEONFORK);
  try {
    locker->lock(data, bytes);
  } catch (...) {
    unmap_pages(data, bytes);
    throw;
  }
  const auto free = [=, home = HomeProcess()](void* pages) {
    if (!home.forked()) unpin_pages(*locker, pages, bytes, device);
  };
  return at::from_blob(data, {bytes}, free, at::TensorOptions(at::kByte));
} catch (const std::exception& error) {
  fail("could not pin ", format_bytes(bytes), " of the host's memory beside ",
       format_bytes(ledger.held().total()), "; use offload=\"disk\" or more hosts: ", error.what());
}

}  // namespace

void register_page_locker(at::DeviceType type, const PageLocker* locker) {
  lockers_by_type.at(static_cast<size_t>(type)) = locker;
}

Buffer allocate_pinned(Ledger& ledger, Kind kind, int64_t bytes, at::Device device) {
  return {pin_pages(ledger, bytes, device), ledger.record(kind, bytes)};
}

Buffer PinnedPool::take(Kind kind, int64_t bytes) {
  const int64_t size = round_up(std::max<int64_t>(bytes, 1), kBlockBytes);
  std::unique_lock lock(mutex_);
  std::optional<Range> place = unused_.take(size);
  if (place) {
    count_idle(-size);
  } else {
    // Slabs that are idle now are too small, and would pile up as the program's sizes grow.
    std::vector<at::Tensor> idle = remove_idle_slabs();
    lock.unlock();
    idle.clear();
    at::Tensor slab = pin_pages(*ledger_, size, device_);
    lock.lock();
    place = {next_slab_, next_slab_ + size};
    slabs_[place->begin] = std::move(slab);
    next_slab_ = place->end + kBlockBytes;
  }
  const auto& [begin, slab] = *std::prev(slabs_.upper_bound(place->begin));
  std::byte* data = static_cast<std::byte*>(slab.data_ptr()) + (place->begin - begin);
  lock.unlock();
  const auto free = [pool = shared_from_this(), place = *place, home = HomeProcess()](void*) {
    if (home.forked()) return;
    const std::lock_guard guard(pool->mutex_);
    pool->unused_.add(place);
    pool->count_idle(place.size());
  };
  const c10::InferenceMode ordinary(false);
  return {at::from_blob(data, {bytes}, free, at::TensorOptions(at::kByte)),
          ledger_->record(kind, size)};
}

std::vector<at::Tensor> PinnedPool::remove_idle_slabs() {
  std::vector<at::Tensor> idle;
  if (idle_bytes_ == 0) return idle;
  std::erase_if(slabs_, [&](const auto& slab) {
    const Range place{slab.first, slab.first + slab.second.numel()};
    if (!unused_.gaps(place).empty()) return false;
    unused_.remove(place);
    count_idle(-place.size());
    idle.push_back(slab.second);
    return true;
  });
  return idle;
}

void PinnedPool::count_idle(int64_t change) {
  idle_bytes_ += change;
  idle_entry_ = {};
  idle_entry_ = ledger_->record(Kind::kBuffers, idle_bytes_);
}

}  // namespace aliquot
