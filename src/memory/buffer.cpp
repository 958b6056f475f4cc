#include "memory/buffer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <malloc.h>
#include <sys/mman.h>

#include <cstring>

#include "base/descriptor.h"
#include "base/error.h"
#include "io/checksum.h"
#include "memory/allocator.h"
#include "memory/mapping.h"
#include "memory/pooling.h"

namespace aliquot {
namespace {

constexpr int64_t kSmallestMapping = 256 * kKiB;
constexpr int64_t kTrimPeriod = 32 * kMiB;

/// Outside malloc's heap, so that long-lived state never traps the holes that activations leave,
/// and on huge pages as far as it fills them.
at::Tensor mapped_tensor(Kind kind, int64_t size, at::ScalarType type, int64_t bytes) {
  void* data = map_pages(bytes);
  if (data == nullptr) fail(system_message());
  // A DataLoader's forked workers would otherwise keep a copy of every page that a step rewrites.
  if (kind != Kind::kWeights && kind != Kind::kBuffers) ::madvise(data, bytes, MADV_WIPEONFORK);
  // So that the process holds what the ledger says, however little of a buffer has been used yet.
  if (kind == Kind::kBuffers) std::memset(data, 0, bytes);
  return at::from_blob(
      data, {size}, [bytes](void* pages) { unmap_pages(pages, bytes); }, at::TensorOptions(type));
}

}  // namespace

Buffer allocate(Ledger& ledger, Kind kind, int64_t size, at::ScalarType type, at::Device device) {
  const int64_t bytes = size * static_cast<int64_t>(c10::elementSize(type));
  try {
    const c10::InferenceMode ordinary(false);
    // A Meter would count a tensor that the ledger has, such as a moment that backward makes.
    const bool metered = CpuAllocator::pass_thread != 0 && process_wide<CpuAllocator>().meters > 0;
    const int64_t smallest = metered ? CpuAllocator::kSmallestMetered : kSmallestMapping;
    at::Tensor tensor = device.is_cpu() && bytes >= smallest
                            ? mapped_tensor(kind, size, type, bytes)
                            : at::zeros({size}, at::TensorOptions(type).device(device));
    return {std::move(tensor), ledger.record(kind, bytes)};
  } catch (const std::exception& error) {
    std::vector<std::string> held;
    for (const auto& [name, amount] : ledger.held().by_name()) {
      held.push_back(concat(format_bytes(amount), " of ", name));
    }
    fail("could not allocate ", format_bytes(bytes), " on ", device, " beside ",
         join_words(held, "and"), "; use a higher stage, more ranks or offload=: ", error.what());
  }
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  return tensor.detach().as_strided({tensor.numel()}, {1}).view(at::kByte);
}

uint64_t checksum_of(const at::Tensor& tensor) {
  return checksum(tensor.const_data_ptr(), static_cast<int64_t>(tensor.nbytes()));
}

uint64_t checksum_of_touched(const void* data, size_t bytes) {
  const auto page = static_cast<size_t>(::getpagesize());
  const auto* begin = static_cast<const char*>(data);
  const size_t lead = reinterpret_cast<uintptr_t>(begin) % page;
  std::vector<unsigned char> present((lead + bytes + page - 1) / page);
  if (bytes < 16 * page ||
      ::mincore(const_cast<char*>(begin - lead), lead + bytes, present.data()) != 0) {
    return checksum(data, static_cast<int64_t>(bytes));
  }
  uint64_t total = bytes;
  for (size_t i = 0; i < present.size(); ++i) {
    const size_t from = i == 0 ? 0 : i * page - lead;
    const size_t to = std::min(bytes, (i + 1) * page - lead);
    // Neighbours bring in the pages at the ends, so those always count.
    if ((present[i] & 1) == 0 && i != 0 && to != bytes) continue;
    total = total * 31 + i + checksum(begin + from, static_cast<int64_t>(to - from));
  }
  return total;
}

void trim_heap() {
  Pooling::trim();
  ::malloc_trim(0);
}

void trim_heap_after(int64_t bytes) {
  static std::atomic<int64_t> passed = 0;
  if ((passed += bytes) < kTrimPeriod) return;
  passed = 0;
  trim_heap();
}

}  // namespace aliquot
