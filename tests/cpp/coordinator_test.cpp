#include "comm/coordinator.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace aliquot {
namespace {

Request request(int rank, RequestKind kind, const std::string& label = "", int service = 1) {
  return {kind, service, label, "", RankSet::of(rank)};
}

Proposal ordered(Request request) {
  return {{std::move(request)}, false};
}

Proposal unordered(Request request) {
  return {{std::move(request)}, true};
}

/// Like "0 1" for a response with a request from each of ranks 0 and 1.
std::string next_ranks(Coordinator& coordinator) {
  const auto response = coordinator.next();
  if (!response) return "nothing";
  if (response->type == Response::Type::kConflict) return response->requests[0].label;
  std::string text;
  RankSet ranks;
  for (const Request& each : response->requests) ranks |= each.ranks;
  for (const int rank : ranks.list()) text += concat(text.empty() ? "" : " ", rank);
  return text;
}

TEST(Coordinator, ARoundWaitsForEveryRankButARequestDoesNot) {
  Coordinator coordinator(first_ranks(2));
  coordinator.add(ordered(request(0, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  EXPECT_EQ(coordinator.absent(), std::vector{1});
  coordinator.add(unordered(request(1, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.add(ordered(request(1, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, EndlessRequestsDoNotStarveARoundThatCameBeforeThem) {
  Coordinator coordinator(first_ranks(2));
  coordinator.add(ordered(request(0, RequestKind::kWork)));
  coordinator.add(ordered(request(1, RequestKind::kWork)));
  std::string orders;
  for (int i = 0; i < 6; ++i) {
    coordinator.add(unordered(request(1, RequestKind::kWork)));
    orders += next_ranks(coordinator) + ",";
  }
  EXPECT_EQ(orders, "1,1,1,1,0 1,1,");
}

TEST(Coordinator, AMarkWaitsForAllRequestsThatCameBeforeIt) {
  Coordinator coordinator(first_ranks(2));
  for (int i = 0; i < 9; ++i) coordinator.add(unordered(request(1, RequestKind::kWork)));
  coordinator.add(ordered(request(0, RequestKind::kSyncPoint)));
  coordinator.add(ordered(request(1, RequestKind::kSyncPoint)));
  for (int i = 0; i < 9; ++i) EXPECT_EQ(next_ranks(coordinator), "1");
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

Request common(int rank, const std::string& unit) {
  return {RequestKind::kCoalesced, 1, "read", unit, RankSet::of(rank)};
}

TEST(Coordinator, CommonWorkWaitsForRanksThatAreOnTheirWay) {
  Coordinator coordinator(first_ranks(3));
  coordinator.add(unordered(common(0, "a")));
  coordinator.add(unordered(common(1, "a")));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  coordinator.add(unordered(common(2, "a")));
  EXPECT_EQ(next_ranks(coordinator), "0 1 2");

  coordinator.add(unordered(common(0, "b")));
  coordinator.add(ordered(request(1, RequestKind::kSyncPoint, "step")));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
  coordinator.add(ordered(request(2, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "0");
  EXPECT_FALSE(coordinator.deadline());
}

TEST(Coordinator, CommonWorkWaitsOnceForARankThatIsAway) {
  Coordinator coordinator(first_ranks(2));
  const auto start = Clock::now();
  coordinator.add(unordered(common(0, "a")));
  EXPECT_FALSE(coordinator.next(start));
  EXPECT_EQ(coordinator.deadline(), start + Coordinator::kPatience);
  EXPECT_TRUE(coordinator.next(start + Coordinator::kPatience));
  coordinator.add(unordered(common(0, "b")));
  EXPECT_EQ(next_ranks(coordinator), "0");

  coordinator.add(unordered(request(1, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.add(unordered(common(0, "c")));
  EXPECT_EQ(next_ranks(coordinator), "nothing");
}

TEST(Coordinator, ARankThatIsAheadInItsReadsLetsTheOthersCatchUp) {
  Coordinator coordinator(first_ranks(2));
  coordinator.add(unordered(common(0, "b")));
  coordinator.add(unordered(common(1, "a")));
  coordinator.add(unordered(common(1, "b")));
  EXPECT_EQ(next_ranks(coordinator), "1");
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, TheWeakestGoFirst) {
  Coordinator coordinator(first_ranks(2));
  coordinator.add(ordered(request(1, RequestKind::kSyncPoint, "step")));
  for (const RequestKind kind :
       {RequestKind::kWork, RequestKind::kFence, RequestKind::kYieldingSyncPoint,
        RequestKind::kUserSubgroupCollective, RequestKind::kOptionalSyncPoint,
        RequestKind::kUserCollective}) {
    coordinator.add(ordered(request(0, kind)));
    EXPECT_EQ(next_ranks(coordinator), "0");
  }
  coordinator.add(ordered(request(0, RequestKind::kSyncPoint, "step")));
  EXPECT_EQ(next_ranks(coordinator), "0 1");
}

TEST(Coordinator, AYieldingSyncPointWaitsForNoRankThatASubgroupMayHoldUp) {
  Coordinator coordinator(first_ranks(2));
  coordinator.add(ordered(request(0, RequestKind::kUserSubgroupCollective)));
  coordinator.add(ordered(request(0, RequestKind::kYieldingSyncPoint)));
  coordinator.add(ordered(request(1, RequestKind::kYieldingSyncPoint)));
  coordinator.add(ordered(request(1, RequestKind::kUserSubgroupCollective)));
  for (const char* ranks : {"1", "0 1", "0"}) EXPECT_EQ(next_ranks(coordinator), ranks);
  for (const int rank : {0, 1}) coordinator.add(ordered(request(rank, RequestKind::kSyncPoint)));
  EXPECT_EQ(next_ranks(coordinator), "0 1");
  coordinator.add(ordered(request(0, RequestKind::kYieldingSyncPoint)));
  EXPECT_FALSE(coordinator.next());
}

TEST(Coordinator, JointWorkNeedsEveryRankAtTheSamePlace) {
  Coordinator coordinator(std::vector{4, 6});
  coordinator.add(ordered(request(0, RequestKind::kCollective, "a sum")));
  coordinator.add(ordered(request(1, RequestKind::kWork)));
  EXPECT_EQ(next_ranks(coordinator), "1");
  coordinator.add(ordered(request(1, RequestKind::kCollective, "a sum")));
  EXPECT_EQ(coordinator.next().value_or(Response{Response::Type::kDrop}).type,
            Response::Type::kRound);
  coordinator.add(ordered(request(0, RequestKind::kCollective, "a sum")));
  coordinator.add(ordered(request(1, RequestKind::kSyncPoint, "step")));
  EXPECT_TRUE(next_ranks(coordinator).starts_with("rank 4 called a sum while rank 6 called step"));
}

TEST(Coordinator, ConflictsSayWhoDidWhat) {
  const auto conflict = [](const Request& first, const Request& second) {
    Coordinator coordinator(first_ranks(2));
    coordinator.add(ordered(first));
    coordinator.add(ordered(second));
    const std::string text = next_ranks(coordinator);
    return text.substr(0, text.find(';'));
  };
  EXPECT_EQ(conflict(request(0, RequestKind::kSyncPoint, "save"),
                     request(1, RequestKind::kSyncPoint, "step")),
            "rank 0 called save while rank 1 called step");
  EXPECT_EQ(conflict(request(0, RequestKind::kUserCollective, "barrier"),
                     request(1, RequestKind::kLeave)),
            "rank 0 called barrier while rank 1 exited");
  EXPECT_EQ(conflict(request(0, RequestKind::kSyncPoint, "step", 1),
                     request(1, RequestKind::kSyncPoint, "step", 2)),
            "rank 0 called step for prepared model number 1 while rank 1 called step for prepared "
            "model number 2");
}

TEST(Coordinator, AnInterruptTakesEveryRanksSyncPointAndWaitsForWork) {
  Coordinator coordinator(first_ranks(3));
  coordinator.add(ordered({RequestKind::kInterrupt, 1, "edit", "1", RankSet::of(0)}));
  coordinator.add(ordered({RequestKind::kInterrupt, 2, "read", "0", RankSet::of(1)}));
  coordinator.add(ordered({RequestKind::kWork, 1, "reduce", "", RankSet::of(2)}));
  coordinator.add(ordered({RequestKind::kSyncPoint, 1, "step", "", RankSet::of(2)}));
  EXPECT_EQ(coordinator.next().value().type, Response::Type::kRound);
  const Response response = coordinator.next().value();
  EXPECT_EQ(response.type, Response::Type::kInterrupt);
  EXPECT_EQ(response.requests.front().service, 2);
  EXPECT_EQ(coordinator.absent(), first_ranks(3));
}

}  // namespace
}  // namespace aliquot
