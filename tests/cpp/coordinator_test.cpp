#include "comm/coordinator.h"

#include <gtest/gtest.h>

#include <random>

#include "base/codec.h"

namespace aliquot {
namespace {

Note note(int rank, NoteKind kind, const std::string& label = "", int service = 1) {
  return {kind, service, label, "", rank};
}

/// Like "0 1" for a response with a request from each of ranks 0 and 1.
std::string next_ranks(Coordinator& coordinator) {
  const auto order = coordinator.next();
  if (!order) return "nothing";
  if (order->type == Order::Type::kConflict) return order->notes[0].label;
  std::string text;
  for (const Note& each : order->notes) text += concat(text.empty() ? "" : " ", each.rank);
  return text;
}

TEST(Coordinator, ARoundWaitsForEveryRankButARequestDoesNot) {
  Coordinator coordinator(2);
  coordinator.enqueue(note(0, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  EXPECT_EQ(coordinator.absent(), std::vector{1});
  coordinator.request(note(1, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.enqueue(note(1, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, EndlessRequestsDoNotStarveARoundThatCameBeforeThem) {
  Coordinator coordinator(2);
  coordinator.enqueue(note(0, NoteKind::kWork));
  coordinator.enqueue(note(1, NoteKind::kWork));
  std::string orders;
  for (int i = 0; i < 6; ++i) {
    coordinator.request(note(1, NoteKind::kWork));
    orders += next_ranks(coordinator) + ",";
  }
  EXPECT_EQ(orders, "1,1,1,1,0 1,1,");
}

TEST(Coordinator, AMarkWaitsForAllRequestsThatCameBeforeIt) {
  Coordinator coordinator(2);
  for (int i = 0; i < 9; ++i) coordinator.request(note(1, NoteKind::kWork));
  coordinator.enqueue(note(0, NoteKind::kCall));
  coordinator.enqueue(note(1, NoteKind::kCall));
  for (int i = 0; i < 9; ++i) EXPECT_EQ(next_ranks(coordinator), "1");
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

Note common(int rank, const std::string& unit) {
  return {NoteKind::kCommon, 1, "read", unit, rank};
}

TEST(Coordinator, CommonWorkWaitsForRanksThatAreOnTheirWay) {
  Coordinator coordinator(3);
  coordinator.request(common(0, "a"));
  coordinator.request(common(1, "a"));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  coordinator.request(common(2, "a"));
  EXPECT_EQ(next_ranks(coordinator), "0 1 2");

  coordinator.request(common(0, "b"));
  coordinator.enqueue(note(1, NoteKind::kCall, "step"));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  coordinator.enqueue(note(2, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "0");
  EXPECT_FALSE(coordinator.deadline());
}

TEST(Coordinator, CommonWorkWaitsOnceForARankThatIsAway) {
  Coordinator coordinator(2);
  const auto start = Clock::now();
  coordinator.request(common(0, "a"));
  EXPECT_FALSE(coordinator.next(start));
  EXPECT_EQ(coordinator.deadline(), start + Coordinator::kPatience);
  EXPECT_TRUE(coordinator.next(start + Coordinator::kPatience));
  coordinator.request(common(0, "b"));
  EXPECT_EQ(next_ranks(coordinator), "0");

  coordinator.request(note(1, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.request(common(0, "c"));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
}

TEST(Coordinator, ARankThatIsAheadInItsReadsLetsTheOthersCatchUp) {
  Coordinator coordinator(2);
  coordinator.request(common(0, "b"));
  coordinator.request(common(1, "a"));
  coordinator.request(common(1, "b"));
  EXPECT_EQ(next_ranks(coordinator), "1");
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, TheWeakestGoFirst) {
  Coordinator coordinator(2);
  coordinator.enqueue(note(1, NoteKind::kCall, "step"));
  for (const NoteKind kind : {NoteKind::kWork, NoteKind::kFence, NoteKind::kPartial,
                              NoteKind::kOffer, NoteKind::kForeign}) {
    coordinator.enqueue(note(0, kind));
    EXPECT_EQ(next_ranks(coordinator), "0");
  }
  coordinator.enqueue(note(0, NoteKind::kCall, "step"));
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, JointWorkNeedsEveryRankAtTheSamePlace) {
  Coordinator coordinator(std::vector{4, 6});
  coordinator.enqueue(note(0, NoteKind::kJoint, "a sum"));
  coordinator.enqueue(note(1, NoteKind::kWork));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.enqueue(note(1, NoteKind::kJoint, "a sum"));
  EXPECT_EQ(coordinator.next().value_or(Order{Order::Type::kDrop}).type, Order::Type::kRound);
  coordinator.enqueue(note(0, NoteKind::kJoint, "a sum"));
  coordinator.enqueue(note(1, NoteKind::kCall, "step"));
  EXPECT_TRUE(next_ranks(coordinator).starts_with("rank 4 called a sum while rank 6 called step"));
}

TEST(Coordinator, ConflictsSayWhoDidWhat) {
  const auto conflict = [](const Note& first, const Note& second) {
    Coordinator coordinator(2);
    coordinator.enqueue(first);
    coordinator.enqueue(second);
    const std::string text = next_ranks(coordinator);
    return text.substr(0, text.find(';'));
  };
  EXPECT_EQ(conflict(note(0, NoteKind::kCall, "save"), note(1, NoteKind::kCall, "step")),
            "rank 0 called save while rank 1 called step");
  EXPECT_EQ(conflict(note(0, NoteKind::kForeign, "barrier"), note(1, NoteKind::kLeave)),
            "rank 0 called barrier while rank 1 exited");
  EXPECT_EQ(conflict(note(0, NoteKind::kCall, "step", 1), note(1, NoteKind::kCall, "step", 2)),
            "rank 0 called step for prepared model number 1 while rank 1 called step for prepared "
            "model number 2");
}

TEST(Coordinator, AServiceIsDroppedOnlyOnceAllHaveRetiredIt) {
  Coordinator coordinator(2);
  coordinator.retire(4);
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  coordinator.retire(4);
  EXPECT_EQ(coordinator.next().value_or(Order{}).type, Order::Type::kDrop);
  EXPECT_EQ(next_ranks(coordinator), "nothing");
}

TEST(Coordinator, OrdersDoNotDependOnWhenNotesArrive) {
  constexpr int kRanks = 4;
  for (unsigned program = 0; program < 50; ++program) {
    std::vector<std::string> transcripts;
    for (unsigned timing = 0; timing < 4; ++timing) {
      std::mt19937 random(program);
      std::vector<std::deque<Note>> programs(kRanks);
      size_t left = 0;
      for (int rank = 0; rank < kRanks; ++rank) {
        for (auto i = random() % 30; i > 0; --i) {
          programs[rank].push_back(note(rank, static_cast<NoteKind>(random() % 5), concat(i)));
        }
        programs[rank].push_back(note(rank, NoteKind::kCall, "step"));
        left += programs[rank].size();
      }
      random.seed(timing);
      Coordinator coordinator(kRanks);
      std::string& transcript = transcripts.emplace_back();
      for (int turn = 0; left > 0; ++turn) {
        ASSERT_LT(turn, 100'000) << "deadlock";
        if (auto& notes = programs[random() % kRanks]; !notes.empty()) {
          coordinator.enqueue(notes.front());
          notes.pop_front();
        }
        if (const auto order = random() % 2 == 0 ? coordinator.next() : std::nullopt) {
          transcript += encode(*order);
          left -= order->notes.size();
        }
      }
      EXPECT_EQ(transcript, transcripts.front());
    }
  }
}

}  // namespace
}  // namespace aliquot
