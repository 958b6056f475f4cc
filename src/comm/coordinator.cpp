#include "comm/coordinator.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/transformed.h"

namespace aliquot {
namespace {

bool same_work(const Request& a, const Request& b) {
  return same_call(a, b) && a.payload == b.payload;
}

}  // namespace

// A subtree's sums go to its first rank, so they are added up as if no rank had differed.
void Coordinator::add(const Proposal& proposal) {
  for (Request request : proposal.requests) {
    for (const int rank : std::exchange(request.ranks, {}).list()) {
      request.ranks = RankSet::of(rank);
      enqueue(ranks_[rank], request, proposal.unordered);
      request.sums.clear();
    }
  }
}

void Coordinator::enqueue(RankState& rank, Request request, bool unordered) {
  if (request.kind == RequestKind::kDisplace) {
    for (Request& each : rank.queue) each.position = kNoPosition;
    for (Unordered& each : rank.unordered) each.request.position = kNoPosition;
  }
  if (unordered) {
    rank.away = false;
    rank.unordered.push_back({std::move(request), rank.enqueued});
    ++unordered_;
    return;
  }
  absent_ -= rank.queue.empty() ? 1 : 0;
  ++rank.enqueued;
  rank.queue.push_back(std::move(request));
}

Request Coordinator::take_head(RankState& rank) {
  Request head = std::move(rank.queue.front());
  rank.queue.pop_front();
  absent_ += rank.queue.empty() ? 1 : 0;
  return head;
}

std::vector<const Request*> Coordinator::asked_later() const {
  std::vector<const Request*> found;
  for (const RankState& rank : ranks_) {
    for (const auto& [request, enqueued] : rank.unordered) {
      const auto same = [&, &wanted = request](auto* other) { return same_work(wanted, *other); };
      if (!same(&rank.unordered.front().request) && std::ranges::none_of(found, same))
        found.push_back(&request);
    }
  }
  return found;
}

// Rounds shorten all queues alike. So a rank with more in its queue than came before a request is
// past that place, or waiting at a fence; and no fence is released before its rank's unordered
// requests are served. The others lag behind it.
Response Coordinator::take_unordered(Clock::time_point now) {
  const auto may_lag = [](const RankState& rank) { return rank.unordered.empty() && !rank.away; };
  int64_t shortest = std::numeric_limits<int64_t>::max();
  for (const RankState& rank : ranks_) {
    if (may_lag(rank)) shortest = std::min<int64_t>(shortest, std::ssize(rank.queue));
  }
  const bool impatient = deadline_ && now >= *deadline_;
  std::optional<std::vector<const Request*>> later;
  std::vector<RankState*> ready;
  std::vector<RankState*> early;
  bool holding = false;
  int64_t farthest = -1;
  for (RankState& rank : ranks_) {
    if (rank.unordered.empty()) continue;
    const Request& head = rank.unordered.front().request;
    if (head.kind != RequestKind::kCoalesced) {
      ready.push_back(&rank);
      continue;
    }
    const int64_t before = std::ssize(rank.queue) - rank.since();
    if (shortest <= before && !impatient) {
      holding = true;
      continue;
    }
    farthest = std::max(farthest, before);
    if (!later) later = asked_later();
    // A rank that has got ahead lets the others catch up.
    const auto same = [&](const Request* other) { return same_work(head, *other); };
    (std::ranges::any_of(*later, same) ? early : ready).push_back(&rank);
  }
  for (RankState& rank : ranks_)
    rank.away = rank.away || (may_lag(rank) && std::ssize(rank.queue) <= farthest);

  std::vector<Request> requests;
  for (RankState* rank : ready.empty() ? early : ready) {
    requests.push_back(std::move(rank->unordered.front().request));
    rank->unordered.pop_front();
    --unordered_;
  }
  if (!holding || !requests.empty()) {
    deadline_.reset();
  } else if (!deadline_) {
    deadline_ = now + kPatience;
  }
  return {Response::Type::kUnordered, merge_equal(std::move(requests))};
}

// A thread that evaluates in a loop always has a request waiting.
bool Coordinator::is_overdue() const {
  constexpr int kMostUnorderedInARow = 4;
  const auto has_older = [](const RankState& rank) {
    return std::ssize(rank.queue) > rank.since();
  };
  return unordered_in_a_row_ >= kMostUnorderedInARow && std::ranges::all_of(ranks_, has_older);
}

std::optional<Response> Coordinator::next(Clock::time_point now) {
  if (Response response = is_overdue() ? Response{} : take_unordered(now);
      !response.requests.empty()) {
    ++unordered_in_a_row_;
    return response;
  }
  unordered_in_a_row_ = 0;
  for (RankState& rank : ranks_) {
    if (yielding_ && rank.is_at(RequestKind::kYieldingSyncPoint))
      return respond_to_heads({take_head(rank)});
  }
  if (absent_ > 0) return std::nullopt;

  RequestKind weakest = RequestKind::kLeave;
  bool unanimous = true;
  for (const RankState& rank : ranks_) {
    weakest = std::min(weakest, rank.queue.front().kind);
    unanimous = unanimous && same_call(rank.queue.front(), ranks_[0].queue.front());
  }
  const auto any_at = [&](RequestKind kind) {
    return std::ranges::any_of(ranks_, [&](const RankState& rank) { return rank.is_at(kind); });
  };
  if (weakest == RequestKind::kYieldingSyncPoint)
    yielding_ = any_at(RequestKind::kUserSubgroupCollective);
  if (weakest == RequestKind::kSyncPoint) yielding_ = false;
  if (!unanimous && (weakest >= RequestKind::kSyncPoint ||
                     (weakest == RequestKind::kUserCollective && any_at(RequestKind::kLeave)))) {
    return conflict();
  }
  return weakest == RequestKind::kInterrupt ? interrupt() : take_heads(weakest);
}

Response Coordinator::take_heads(RequestKind kind) {
  std::vector<Request> requests;
  std::vector<std::vector<double>> terms(ranks_.size());
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!ranks_[rank].is_at(kind)) continue;
    terms[rank] = std::exchange(requests.emplace_back(take_head(ranks_[rank])).sums, {});
  }
  requests.front().sums = sum_in_tree_order(terms);
  return respond_to_heads(merge_equal(std::move(requests)));
}

Response Coordinator::interrupt() {
  std::vector<Request> interrupts;
  for (const RankState& rank : ranks_) {
    if (rank.is_at(RequestKind::kInterrupt)) {
      interrupts.push_back(rank.queue.front());
    } else if (!rank.is_at(RequestKind::kSyncPoint) &&
               !rank.is_at(RequestKind::kOptionalSyncPoint)) {
      Response refusal = conflict();
      refusal.requests.front().label +=
          ". A rank may use .grad alone only while the others are at optimizer.step(), or have "
          "gradients too and are at optimizer.zero_grad() or a blocking collective";
      return refusal;
    }
  }
  for (RankState& rank : ranks_) take_head(rank);
  return respond_to_heads(std::move(interrupts));
}

std::vector<int> Coordinator::absent() const {
  std::vector<int> ranks = first_ranks(static_cast<int>(ranks_.size()));
  std::erase_if(ranks, [&](int rank) { return !ranks_[rank].queue.empty(); });
  return ranks;
}

Response Coordinator::conflict() const {
  std::map<std::string, std::set<int>> models_by_label;
  for (const RankState& rank : ranks_)
    models_by_label[rank.queue.front().label].insert(rank.queue.front().service);
  std::map<std::string, std::vector<int>> ranks_by_action;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Request& request = ranks_[rank].queue.front();
    std::string action =
        request.kind == RequestKind::kLeave ? "exited" : concat("called ", request.label);
    if (models_by_label[request.label].size() > 1)
      action += concat(" for prepared model number ", std::abs(request.service));
    ranks_by_action[action].push_back(job_ranks_[rank]);
  }
  const auto parts = transformed(
      ranks_by_action, [](auto& each) { return concat(name_ranks(each.second), " ", each.first); });
  const std::string why =
      concat(join_words(parts, "while"),
             "; all ranks must make the same collective calls, in the same order");
  return {Response::Type::kConflict, {Request{.label = why}}};
}

}  // namespace aliquot
