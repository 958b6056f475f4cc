// Collectives between two ranks of one host, each posted, ordered by rank 0 and served on the
// worker as the engine's are. Bytes are those of the whole bf16 buffer.
#include <benchmark/benchmark.h>

#include <array>
#include <cstring>

#include "comm/outboxes.h"
#include "comm/sequencer.h"
#include "comm/shared_memory.h"
#include "kernels/kernels.h"
#include "tests/cpp/thread_ranks.h"

namespace aliquot {
namespace {

constexpr Seconds kTimeout{60};
constexpr int kRounds = 50;

enum class Collective : uint8_t { kSyncPoint, kReduceScatter, kAllGather };

class Halves final : public Service {
 public:
  Halves(Collective collective, int rank, int64_t bytes, std::byte* memory, const Alarm& alarm)
      : collective_(collective),
        rank_(rank),
        half_(bytes / 2),
        outboxes_(memory, rank, 2, half_, alarm),
        whole_(bytes),
        shard_(half_) {}

  void serve(std::span<const Request> /*notes*/, const std::any& /*attachment*/) override {
    const int other = 1 - rank_;
    const bool gathering = collective_ == Collective::kAllGather;
    std::memcpy(outboxes_.outbox(), gathering ? shard_.data() : half_of(other), half_);
    outboxes_.address(other, 0);
    outboxes_.publish();
    auto* arrived = const_cast<std::byte*>(outboxes_.from(other));
    if (gathering) {
      std::memcpy(half_of(rank_), shard_.data(), half_);
      std::memcpy(half_of(other), arrived, half_);
      return;
    }
    const std::array<Term, 2> terms{
        {{{Format::kBf16, half_of(rank_)}}, {{Format::kBf16, arrived}}}};
    supported_kernels().front()->sum({Format::kBf16, shard_.data()}, terms.data(), 2, half_ / 2);
  }

 private:
  std::byte* half_of(int rank) { return whole_.data() + rank * half_; }

  Collective collective_;
  int rank_;
  int64_t half_;
  Outboxes outboxes_;
  std::vector<std::byte> whole_;
  std::vector<std::byte> shard_;
};

/// The mean of one, once the buffers are warm.
Seconds time_collective(Collective collective, int64_t bytes) {
  Seconds taken{};
  run_ranks(2, [&](const Rank& place) {
    const auto attempt = SharedMemory::create(place.rank, 2, Outboxes::bytes_needed(2, bytes / 2),
                                              place.all_gather, kTimeout);
    if (!attempt.memory) fail(attempt.obstacle);
    Sequencer sequencer(place.rank, {0, 1}, place.control_channel());
    sequencer.add_service(1, std::make_shared<Halves>(collective, place.rank, bytes,
                                                      attempt.memory->data(), sequencer.alarm()));
    const RequestKind kind =
        collective == Collective::kSyncPoint ? RequestKind::kSyncPoint : RequestKind::kWork;
    Clock::time_point start;
    for (int round = -2; round < kRounds; ++round) {
      if (round == 0) start = Clock::now();
      sequencer.wait(sequencer.enqueue({kind, 1, "a round"}), kTimeout, "a round");
    }
    if (place.rank == 0) taken = (Clock::now() - start) / kRounds;
    sequencer.leave(kTimeout);
  });
  return taken;
}

void two_ranks(benchmark::State& state, Collective collective) {
  while (state.KeepRunning())
    state.SetIterationTime(time_collective(collective, state.range()).count());
  if (state.range() > 0) state.SetBytesProcessed(state.iterations() * state.range());
}

void by_hand(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseManualTime()->Iterations(5)->Unit(benchmark::kMicrosecond);
}

BENCHMARK_CAPTURE(two_ranks, meeting, Collective::kSyncPoint)->Arg(0)->Apply(by_hand);
BENCHMARK_CAPTURE(two_ranks, reduce_scatter, Collective::kReduceScatter)
    ->Arg(kMiB)
    ->Arg(16 * kMiB)
    ->Apply(by_hand);
BENCHMARK_CAPTURE(two_ranks, all_gather, Collective::kAllGather)
    ->Arg(kMiB)
    ->Arg(16 * kMiB)
    ->Apply(by_hand);

}  // namespace
}  // namespace aliquot
