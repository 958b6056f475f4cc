// The kernels beside the memory's own speed. Bytes count what is read and what is written, and each
// thread has numbers of its own, far more than a cache holds.
#include "kernels/kernels.h"

#include <benchmark/benchmark.h>

#include <array>
#include <cstring>
#include <thread>

#include "memory/arena.h"
#include "optim/settings.h"

namespace aliquot {
namespace {

/// Planes that lie a power of two apart compete for a cache's places, which can halve the speed.
constexpr int64_t kElements = 33 * kMiB;

/// On huge pages, as the engine's are. Every number starts near 0.01, in any format but fp16.
class Planes {
 public:
  void* take(int64_t element_bytes) {
    const int64_t bytes = round_up(kElements * element_bytes, kHugePage);
    return std::memset(arena_.take(bytes), 0x3c, bytes);
  }

 private:
  Arena arena_{32 * kElements};
};

void count_bytes(benchmark::State& state, int64_t element_bytes) {
  state.SetBytesProcessed(state.iterations() * kElements * element_bytes);
  state.SetItemsProcessed(state.iterations() * kElements);
}

void memory_copy(benchmark::State& state) {
  Planes planes;
  void* from = planes.take(4);
  void* to = planes.take(4);
  while (state.KeepRunning()) benchmark::DoNotOptimize(std::memcpy(to, from, 4 * kElements));
  count_bytes(state, 8);
}

#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void count_up(uint32_t* __restrict a, uint32_t* __restrict b, uint32_t* __restrict c, uint32_t* __restrict d) {
  for (int64_t i = 0; i < kElements; ++i) {
    ++a[i];
    ++b[i];
    ++c[i];
    ++d[i];
  }
}

/// Reads and rewrites four planes side by side, with next to no arithmetic: the update's bound.
void memory_in_place(benchmark::State& state) {
  Planes planes;
  std::array<uint32_t*, 4> all{};
  for (uint32_t*& plane : all) plane = static_cast<uint32_t*>(planes.take(4));
  while (state.KeepRunning()) {
    count_up(all[0], all[1], all[2], all[3]);
    benchmark::ClobberMemory();
  }
  count_bytes(state, 32);
}

void update_adamw(benchmark::State& state, Format format, Rule rule) {
  Planes planes;
  const int64_t width = format == Format::kF32 ? 4 : 2;
  const int64_t moment = rule == Rule::kByteAdam ? 1 : 4;
  const Elements weights{format, planes.take(width), width == 2 ? planes.take(2) : nullptr};
  const Elements gradients{format, planes.take(width)};
  const Moments moments{planes.take(moment), planes.take(moment)};
  Update update =
      ParameterGroup{
          .algorithm = Algorithm::kAdam, .lr = 1e-6, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}
          .update(100);
  update.rule = rule;
  while (state.KeepRunning()) {
    supported_kernels().front()->update(update, weights, gradients, moments, kElements);
  }
  count_bytes(state, width + 2 * (4 + 2 * moment));
}

/// Two ranks' gradients into a shard, with the squares for the norm.
void sum_of_two(benchmark::State& state, Format format) {
  Planes planes;
  const int64_t width = format == Format::kF32 ? 4 : 2;
  const std::array<Term, 2> terms{{{{format, planes.take(width)}}, {{format, planes.take(width)}}}};
  const Elements out{format, planes.take(width)};
  while (state.KeepRunning()) {
    benchmark::DoNotOptimize(supported_kernels().front()->sum(out, terms.data(), 2, kElements));
  }
  count_bytes(state, 3 * width);
}

void on_threads(benchmark::internal::Benchmark* benchmark) {
  const int most = std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, 8);
  benchmark->ThreadRange(1, most)->UseRealTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK(memory_copy)->Apply(on_threads);
BENCHMARK(memory_in_place)->Apply(on_threads);
BENCHMARK_CAPTURE(update_adamw, bf16, Format::kBf16, Rule::kAdam)->Apply(on_threads);
BENCHMARK_CAPTURE(update_adamw, fp32, Format::kF32, Rule::kAdam)->Apply(on_threads);
BENCHMARK_CAPTURE(update_adamw, bf16_8bit, Format::kBf16, Rule::kByteAdam)->Apply(on_threads);
BENCHMARK_CAPTURE(sum_of_two, bf16, Format::kBf16)->Apply(on_threads);
BENCHMARK_CAPTURE(sum_of_two, fp32, Format::kF32)->Apply(on_threads);

}  // namespace
}  // namespace aliquot
