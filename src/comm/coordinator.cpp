#include "comm/coordinator.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/transformed.h"

namespace aliquot {

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

int rank_among(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

bool same_call(const Request& a, const Request& b) {
  return a.kind == b.kind && a.service == b.service && a.label == b.label;
}

void Coordinator::enqueue(Request request) {
  const bool is_users = request.kind == RequestKind::kUserCollective ||
                        request.kind == RequestKind::kUserSubgroupCollective;
  RankState& rank = ranks_[request.rank];
  rank.user_collective = is_users ? request.label : "";
  ++rank.enqueued;
  rank.queue.push_back(std::move(request));
}

void Coordinator::enqueue_unordered(Request request) {
  RankState& rank = ranks_[request.rank];
  rank.away = false;
  rank.unordered.push_back({std::move(request), rank.enqueued});
}

// Rounds shorten all queues alike. So a rank with more in its queue than came before the request is
// past that place, or waiting at a fence; and no fence is released before its rank's unordered
// requests are served.
std::vector<int> Coordinator::lagging_behind(int rank) const {
  const int64_t before = std::ssize(ranks_[rank].queue) - ranks_[rank].since();
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(ranks_); ++other) {
    const RankState& state = ranks_[other];
    if (state.unordered.empty() && !state.away && std::ssize(state.queue) <= before) {
      ranks.push_back(other);
    }
  }
  return ranks;
}

bool Coordinator::is_asked_later(const Request& request) const {
  const auto same = [&](const Unordered& other) {
    return same_call(other.request, request) && other.request.payload == request.payload;
  };
  return std::ranges::any_of(ranks_, [&](const RankState& rank) {
    const std::deque<Unordered>& queue = rank.unordered;
    return !queue.empty() && !same(queue.front()) && std::ranges::any_of(queue, same);
  });
}

Response Coordinator::take_unordered(Clock::time_point now) {
  const bool impatient = deadline_ && now >= *deadline_;
  std::vector<int> ready;
  std::vector<int> early;
  bool holding = false;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (ranks_[rank].unordered.empty()) continue;
    const Request& head = ranks_[rank].unordered.front().request;
    const bool common = head.kind == RequestKind::kCoalesced;
    const std::vector<int> lagging = common ? lagging_behind(rank) : std::vector<int>();
    if (!lagging.empty() && !impatient) {
      holding = true;
      continue;
    }
    for (const int other : lagging) ranks_[other].away = true;
    // A rank that has got ahead lets the others catch up.
    (common && is_asked_later(head) ? early : ready).push_back(rank);
  }
  Response response{Response::Type::kUnordered};
  for (const int rank : ready.empty() ? early : ready) {
    response.requests.push_back(std::move(ranks_[rank].unordered.front().request));
    ranks_[rank].unordered.pop_front();
  }
  if (!holding || !response.requests.empty()) {
    deadline_.reset();
  } else if (!deadline_) {
    deadline_ = now + kPatience;
  }
  return response;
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
  for (auto entry = retired_.begin(); entry != retired_.end(); ++entry) {
    if (entry->second < ranks_.size()) continue;
    return Response{Response::Type::kDrop,
                    {Request{.service = retired_.extract(entry).key(), .rank = -1}}};
  }
  for (RankState& rank : ranks_) {
    if (!yielding_ || !rank.is_at(RequestKind::kYieldingSyncPoint)) continue;
    Response response{Response::Type::kFences, {std::move(rank.queue.front())}};
    rank.queue.pop_front();
    return response;
  }
  if (!absent().empty()) return std::nullopt;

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
  if (weakest == RequestKind::kInterrupt) return interrupt();
  const bool work = weakest == RequestKind::kWork || weakest == RequestKind::kCollective;
  Response response{work ? Response::Type::kRound : Response::Type::kFences};
  for (RankState& rank : ranks_) {
    if (rank.queue.front().kind != weakest) continue;
    response.requests.push_back(std::move(rank.queue.front()));
    rank.queue.pop_front();
  }
  return response;
}

Response Coordinator::interrupt() {
  std::optional<Request> chosen;
  for (const RankState& rank : ranks_) {
    if (rank.is_at(RequestKind::kInterrupt)) {
      if (!chosen || rank.queue.front().payload < chosen->payload) chosen = rank.queue.front();
    } else if (!rank.is_at(RequestKind::kSyncPoint) &&
               !rank.is_at(RequestKind::kOptionalSyncPoint)) {
      Response refusal = conflict();
      refusal.requests.front().label +=
          ". A rank may use .grad alone only while the others are at optimizer.step(), or have "
          "gradients too and are at optimizer.zero_grad() or a blocking collective";
      return refusal;
    }
  }
  for (RankState& rank : ranks_) rank.queue.pop_front();
  return {Response::Type::kInterrupt, {chosen.value()}};
}

Response Coordinator::conflict() const {
  return {Response::Type::kConflict, {Request{.label = describe_conflict(), .rank = -1}}};
}

std::vector<int> Coordinator::absent() const {
  std::vector<int> ranks = first_ranks(static_cast<int>(ranks_.size()));
  std::erase_if(ranks, [&](int rank) { return !ranks_[rank].queue.empty(); });
  return ranks;
}

std::string Coordinator::describe_conflict() const {
  std::map<std::string, std::vector<int>> ranks_by_action;
  const auto heads = transformed(ranks_, [](const RankState& rank) { return rank.queue.front(); });
  for (const Request& request : heads) {
    std::string action =
        request.kind == RequestKind::kLeave ? "exited" : concat("called ", request.label);
    const bool several_models = std::ranges::any_of(heads, [&](const Request& other) {
      return other.label == request.label && other.service != request.service;
    });
    if (several_models) action += concat(" for prepared model number ", request.service);
    ranks_by_action[action].push_back(job_ranks_[request.rank]);
  }
  const auto parts = transformed(
      ranks_by_action, [](auto& each) { return concat(name_ranks(each.second), " ", each.first); });
  return concat(join_words(parts, "while"),
                "; all ranks must make the same collective calls, in the same order");
}

}  // namespace aliquot
