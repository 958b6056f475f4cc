// Runs the bodies of the engine's CUDA kernels on the simulated device, a few threads to a launch.
#include "kernels.h"

#include "late.h"
#include "shard/launches.h"

namespace late {
namespace {

using aliquot::DeviceQueue;
using aliquot::Elements;
using aliquot::LaunchList;

constexpr int64_t kThreads = 3;

c10::Stream stream_of(DeviceQueue queue) {
  return c10::Stream(c10::Stream::UNSAFE,
                     c10::Device(kType, static_cast<c10::DeviceIndex>(queue.device)),
                     reinterpret_cast<c10::StreamId>(queue.stream));
}

void note_plane(std::vector<Bytes>& ranges, const void* data, int64_t bytes) {
  if (data != nullptr && bytes > 0) ranges.push_back({data, static_cast<size_t>(bytes)});
}

void note_numbers(std::vector<Bytes>& ranges, Elements numbers, int64_t size) {
  note_plane(ranges, numbers.stored, size * (aliquot::is_half(numbers.format) ? 2 : 4));
  note_plane(ranges, numbers.low_bits, size * (numbers.format == aliquot::Format::kBf16 ? 2 : 4));
}

void sum_kernel(DeviceQueue queue, Elements out, const LaunchList<aliquot::Term>& terms,
                int64_t size) {
  std::vector<Bytes> reads;
  std::vector<Bytes> writes;
  for (int i = 0; i < terms.count; ++i) note_numbers(reads, terms.items.at(i).values, size);
  note_numbers(writes, out, size);
  launch(stream_of(queue), "the sum", reads, writes, [=] {
    for (int64_t i = 0; i < kThreads; ++i) sum_stripe(out, terms, size, {i, kThreads});
  });
}

void update_kernel(DeviceQueue queue, const LaunchList<aliquot::UpdateItem>& list,
                   const double* factor) {
  std::vector<Bytes> reads;
  std::vector<Bytes> writes;
  note_plane(reads, factor, sizeof(double));
  for (int i = 0; i < list.count; ++i) {
    const auto& [update, weights, gradients, moments, size] = list.items.at(i);
    note_numbers(reads, gradients, size);
    note_numbers(writes, weights, size);
    for (const void* moment : {moments.first, moments.second, moments.largest}) {
      note_plane(writes, moment, size * (update.rule == aliquot::Rule::kByteAdam ? 1 : 4));
    }
  }
  launch(stream_of(queue), "the update", reads, writes, [=] {
    for (int64_t i = 0; i < list.count * kThreads; ++i) {
      update_stripe(list.items.at(i / kThreads), factor, {i % kThreads, kThreads});
    }
  });
}

void norm_kernel(DeviceQueue queue, const LaunchList<aliquot::NormItem>& list, double* partials) {
  constexpr int64_t kSums = aliquot::kPartialSums;
  std::vector<Bytes> reads;
  for (int i = 0; i < list.count; ++i)
    note_numbers(reads, list.items.at(i).values, list.items.at(i).size);
  launch(stream_of(queue), "the norm", reads, {{partials, list.count * kSums * sizeof(double)}},
         [=] {
           for (int64_t i = 0; i < list.count * kSums; ++i) {
             partials[i] = norm_stripe(list.items.at(i / kSums), {i % kSums, kSums});
           }
         });
}

constexpr aliquot::DeviceKernels kLateKernels{sum_kernel, update_kernel, norm_kernel};

}  // namespace

void use_kernels(bool used) {
  aliquot::register_device_kernels(kType, used ? &kLateKernels : nullptr);
}

}  // namespace late
