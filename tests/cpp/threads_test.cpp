// The sequencer, its control channel and the shared-memory protocol, with threads for ranks. This
// is the stress test that ThreadSanitizer watches, so the ranks share one mapping of the memory: it
// cannot see a race between two mappings.
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "base/codec.h"
#include "base/sizes.h"
#include "comm/launch_order.h"
#include "comm/outboxes.h"
#include "comm/shared_memory.h"
#include "errors.h"
#include "thread_ranks.h"

namespace aliquot {
namespace {

constexpr Seconds kPatience{60};
constexpr int64_t kCapacity = 4096;

Sequencer::WorkHandle call(Sequencer& sequencer, const std::string& label,
                           const std::string& payload = "", Seconds timeout = kPatience) {
  auto handle = sequencer.enqueue({RequestKind::kSyncPoint, 1, label, payload});
  sequencer.wait(handle, timeout, label);
  return handle;
}

/// For each request, its rank sends a block of one letter to every rank. The letters of enqueued
/// requests are kept in the order in which they came.
class Letters final : public Service {
 public:
  Letters(std::byte* memory, const Rank& place, const Alarm& alarm)
      : place_(place), outboxes_(memory, place.rank, place.size, kCapacity, alarm) {}

  void serve(std::span<const Request> requests, const std::any& attachment) override {
    const int64_t share = kCapacity / place_.size;
    for (int peer = 0; attachment.has_value() && peer < place_.size; ++peer) {
      std::memset(outboxes_.outbox() + peer * share, std::any_cast<int>(attachment) + peer, share);
      outboxes_.address(peer, peer * share);
    }
    outboxes_.publish();
    for (const Request& request : requests) {
      const int letter = decode<int>(request.payload);
      for (const int rank : request.ranks.list()) {
        const std::byte* block = outboxes_.from(rank);
        EXPECT_EQ(std::count(block, block + share, static_cast<std::byte>(letter + place_.rank)),
                  share);
        if (request.label == "posted") transcript += concat(rank, static_cast<char>(letter));
      }
    }
  }

  std::string transcript;

 private:
  Rank place_;
  Outboxes outboxes_;
};

std::string stress(int size) {
  std::shared_ptr<SharedMemory> memory;
  std::string result;
  run_ranks(size, [&](const Rank& place) {
    auto attempt = SharedMemory::create(place.rank, size, Outboxes::bytes_needed(size, kCapacity),
                                        place.all_gather, kPatience);
    if (place.rank == 0) memory = attempt.memory;
    Sequencer sequencer(place.rank, first_ranks(size), place.control_channel());
    const auto letters = std::make_shared<Letters>(memory->data(), place, sequencer.alarm());
    sequencer.add_service(1, letters);
    call(sequencer, "start");

    // A fixed number, as reads that went on until the end would grow with the machine's load.
    const auto read = [&] {
      for (int reads = 0; reads < 8; ++reads) {
        sequencer.wait(sequencer.enqueue_unordered({RequestKind::kWork, 1, "read", encode(33)}, 33),
                       kPatience, "a read");
        std::this_thread::sleep_for(std::chrono::microseconds(300));
      }
    };
    std::jthread reader;
    std::mt19937 random(place.rank);
    for (int step = 0; step < 40; ++step) {
      if (reader.joinable()) reader.join();
      reader = std::jthread(read);
      for (auto work = random() % 30; work > 0; --work) {
        const int letter = 'a' + static_cast<int>(random() % 26);
        const auto handle =
            sequencer.enqueue({RequestKind::kWork, 1, "posted", encode(letter)}, letter);
        if (random() % 4 == 0) sequencer.wait(handle, kPatience, "a sum");
        if (random() % 9 == 0) sequencer.enqueue({RequestKind::kFence});
      }
      // Larger than a socket's buffer.
      const std::string payload(step == 7 ? kMiB : 8, static_cast<char>(step));
      EXPECT_EQ(by_rank(call(sequencer, "step", payload)->payloads), std::vector(size, payload));
    }
    reader.join();
    sequencer.retire_service(1);
    sequencer.leave(kPatience);
    EXPECT_EQ(letters.use_count(), 1);
    EXPECT_EQ(place.all_gather(letters->transcript).front(), letters->transcript);
    if (place.rank == 0) result = letters->transcript;
  });
  return result;
}

TEST(Threads, RanksThatDisagreeFollowOneReproducibleOrder) {
  for (const int size : {1, 2, 5}) {
    const std::string first = stress(size);
    EXPECT_GT(first.size(), 400 * size);
    EXPECT_EQ(stress(size), first);
  }
}

TEST(Threads, AFailureAtAnyMomentReachesEveryRank) {
  constexpr int kSize = 3;
  for (int moment = 0; moment < 30; ++moment) {
    std::vector<std::byte> memory(Outboxes::bytes_needed(kSize, kCapacity));
    run_ranks(kSize, [&](const Rank& place) {
      Sequencer sequencer(place.rank, first_ranks(kSize), place.control_channel());
      sequencer.add_service(1, std::make_shared<Letters>(memory.data(), place, sequencer.alarm()));
      place.all_gather("");
      const std::string error = error_of([&] {
        for (int turn = 0; turn < 1000; ++turn) {
          const auto handle = sequencer.enqueue({RequestKind::kWork, 1, "posted", encode(70)}, 70);
          if (turn == moment && place.rank == moment % kSize) sequencer.abandon("it broke");
          sequencer.wait(handle, kPatience, "a sum");
        }
      });
      EXPECT_EQ(error, concat("it broke (rank ", place.rank, " was waiting for a sum)"));
    });
  }
}

TEST(Threads, ATimeoutNamesTheRankThatIsAbsentOrSilent) {
  for (const bool silent : {false, true}) {
    run_ranks(3, [&](const Rank& place) {
      auto control_channel = place.control_channel();
      std::optional<Sequencer> sequencer;
      if (place.rank != 1 || !silent)
        sequencer.emplace(place.rank, first_ranks(3), std::move(control_channel));
      if (place.rank != 1) {
        const std::string error = error_of([&] { call(*sequencer, "step", "", Seconds(2)); });
        EXPECT_TRUE(
            error.starts_with(silent ? "rank 1 stopped responding" : "rank 1 had not arrived"))
            << error;
      }
      place.all_gather("");
    });
  }
}

/// Four ranks, in the parts {0, 1} and {2, 3}.
void run_in_pairs(const std::function<void(Sequencer& job, Sequencer& pair)>& body) {
  run_ranks(4, [&](const Rank& place) {
    const int first = place.rank / 2 * 2;
    const Rank in_pair{place.rank % 2, 2, [&](const std::string& text) {
                         const std::vector<std::string> all = place.all_gather(text);
                         return std::vector{all[first], all[first + 1]};
                       }};
    Sequencer job(place.rank, first_ranks(4), place.control_channel());
    Sequencer pair(in_pair.rank, {first, first + 1}, in_pair.control_channel(), &job);
    call(job, "start");
    body(job, pair);
    place.all_gather("");
    job.leave(kPatience);
  });
}

TEST(Threads, AConflictInOnePartEndsTheOthersAndNamesRanksOfTheJob) {
  run_in_pairs([](Sequencer& job, Sequencer& pair) {
    if (job.rank() == 0) return;
    const std::string error = error_of([&] { call(pair, job.rank() == 3 ? "save" : "step"); });
    EXPECT_TRUE(error.starts_with("rank 3 called save while rank 2 called step")) << error;
    EXPECT_TRUE(error.find(concat("(rank ", job.rank(), " was waiting")) != std::string::npos);
  });
}

/// Writes down what it serves. It has no lock, so ThreadSanitizer sees two threads in it at once.
class LaunchLog final : public Service {
 public:
  void serve(std::span<const Request> requests, const std::any& /*attachment*/) override {
    text += requests.front().label;
  }

  std::string text;
};

TEST(Threads, LaunchSlotsFallIntoTheOrderOfTheResponses) {
  std::array<std::string, 4> texts;
  run_in_pairs([&](Sequencer& job, Sequencer& pair) {
    const auto log = std::make_shared<LaunchLog>();
    job.add_service(1, log);
    call(job, "ready");
    for (int step = 0; step < 100; ++step) {
      const auto read = job.enqueue_unordered({RequestKind::kWork, 1, "j"});
      job.launch_in_order("all", 4, kPatience, "a turn", [&] { log->text += "J"; });
      pair.launch_in_order(concat(job.rank() / 2), 2, kPatience, "a turn",
                           [&] { log->text += "P"; });
      job.wait(read, kPatience, "a read");
    }
    call(job, "end");
    texts.at(job.rank()) = log->text;
  });
  EXPECT_EQ(texts[0], texts[1]);
  EXPECT_EQ(texts[2], texts[3]);
  for (std::string& text : texts) std::erase(text, 'P');
  EXPECT_EQ(texts[0], texts[2]);
  EXPECT_EQ(std::ranges::count(texts[0], 'J'), 100);
}

TEST(Threads, WorkersAndDirectLaunchesKeepTheProgramsOrder) {
  run_in_pairs([&](Sequencer& job, Sequencer& pair) {
    const auto log = std::make_shared<LaunchLog>();
    job.add_service(1, log);
    pair.add_service(1, log);
    call(job, "ready");
    LaunchOrder order;
    const auto allowed = order.allow_direct_launches();
    std::mt19937 random(0);
    std::string program;
    for (int launch = 0; launch < 300; ++launch) {
      const char who = program.append(1, launch == 299 ? 'd' : "jpd"[random() % 3]).back();
      if (who == 'd') {
        order.launch_directly([&] { log->text += who; });
      } else {
        order.enqueue(who == 'j' ? job : pair, kPatience, {RequestKind::kWork, 1, {who}}, false,
                      {});
      }
    }
    EXPECT_EQ(log->text, program);
  });
}

TEST(Threads, ATurnEndsWithItsErrorOrTheTimeoutAndAFailedJobHoldsNone) {
  run_ranks(2, [](const Rank& place) {
    Sequencer job(place.rank, first_ranks(2), place.control_channel());
    const auto turn = [&] {
      return error_of(
          [&] { job.launch_in_order("key", 2, kPatience, "a turn", [] { fail("no"); }); });
    };
    EXPECT_EQ(turn(), "no");
    call(job, "step");
    if (place.rank == 0) {
      const std::string error =
          error_of([&] { job.launch_in_order("key", 2, Seconds(0.2), "a turn", [] {}); });
      EXPECT_TRUE(error.ends_with("timeout=0.2 seconds (rank 0 was waiting for a turn)")) << error;
      EXPECT_EQ(turn(), "no");
    }
    place.all_gather("");
  });
}

TEST(Threads, ATimeoutPassesOverRanksThatWaitInAnotherPart) {
  run_in_pairs([](Sequencer& job, Sequencer& pair) {
    if (job.rank() == 3) return;
    const std::string error =
        error_of([&] { job.rank() == 2 ? call(pair, "sum") : call(job, "step", "", Seconds(2)); });
    EXPECT_TRUE(error.starts_with("rank 3 had not arrived")) << error;
  });
}

TEST(Threads, AWaitThatMayGiveUpDoesSoOnlyOnceAllRanksWait) {
  std::atomic<bool> last_is_waiting = false;
  run_in_pairs([&](Sequencer& job, Sequencer& pair) {
    if (job.rank() == 3) {
      EXPECT_FALSE(pair.wait_unless_stuck(pair.enqueue({}), kPatience, "a sum"));
      EXPECT_TRUE(last_is_waiting);
    } else if (job.rank() == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      last_is_waiting = true;
    }
    call(job, "step");
  });
}

TEST(SharedMemory, AllRanksSeeOneAnothersWrites) {
  run_ranks(3, [](const Rank& place) {
    const auto attempt = SharedMemory::create(place.rank, 3, 3, place.all_gather, kPatience);
    ASSERT_EQ(attempt.obstacle, "");
    attempt.memory->data()[place.rank] = static_cast<std::byte>(7 + place.rank);
    place.all_gather("");
    EXPECT_EQ(std::memcmp(attempt.memory->data(), "\7\10\11", 3), 0);
  });
}

TEST(SharedMemory, TooLittleSpaceIsFoundAtOnceByAllRanks) {
  run_ranks(2, [](const Rank& place) {
    const auto attempt =
        SharedMemory::create(place.rank, 2, kMiB << 30, place.all_gather, kPatience);
    EXPECT_EQ(attempt.memory, nullptr);
    EXPECT_TRUE(attempt.obstacle.starts_with("1024.0 TiB is needed and /dev/shm allows"));
  });
}

}  // namespace
}  // namespace aliquot
