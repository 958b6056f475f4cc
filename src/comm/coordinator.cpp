#include "comm/coordinator.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace aliquot {
namespace {

Response take_heads(std::vector<std::deque<Request>>& queues, RequestKind kind,
                    Response::Type type) {
  Response response{type};
  for (auto& queue : queues) {
    if (queue.empty() || queue.front().kind != kind) continue;
    response.requests.push_back(std::move(queue.front()));
    queue.pop_front();
  }
  return response;
}

}  // namespace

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
  last_user_collectives_[request.rank] = is_users ? request.label : "";
  ++ranks_[request.rank].enqueued;
  queues_[request.rank].push_back(std::move(request));
}

void Coordinator::enqueue_unordered(Request request) {
  const int rank = request.rank;
  ranks_[rank].away = false;
  unordered_[rank].push_back({std::move(request), ranks_[rank].enqueued});
}

void Coordinator::retire(int service) {
  ++retired_[service];
}

// Rounds shorten all queues alike. So a rank with more in its queue than came before the request is
// past that place, or waiting at a fence; and no fence is released before its rank's unordered
// requests are served.
std::vector<int> Coordinator::lagging_behind(int rank) const {
  const int64_t since = ranks_[rank].enqueued - unordered_[rank].front().enqueued;
  const int64_t before = std::ssize(queues_[rank]) - since;
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(queues_); ++other) {
    if (unordered_[other].empty() && !ranks_[other].away && std::ssize(queues_[other]) <= before) {
      ranks.push_back(other);
    }
  }
  return ranks;
}

bool Coordinator::is_asked_later(const Request& request) const {
  const auto same = [&](const Unordered& other) {
    return same_call(other.request, request) && other.request.payload == request.payload;
  };
  return std::ranges::any_of(unordered_, [&](const std::deque<Unordered>& queue) {
    return !queue.empty() && !same(queue.front()) && std::ranges::any_of(queue, same);
  });
}

Response Coordinator::take_unordered(Clock::time_point now) {
  const bool impatient = deadline_ && now >= *deadline_;
  std::vector<int> ready;
  std::vector<int> early;
  bool holding = false;
  for (int rank = 0; rank < std::ssize(unordered_); ++rank) {
    if (unordered_[rank].empty()) continue;
    const Request& head = unordered_[rank].front().request;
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
    response.requests.push_back(std::move(unordered_[rank].front().request));
    unordered_[rank].pop_front();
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
  if (unordered_in_a_row_ < kMostUnorderedInARow) return false;
  for (size_t rank = 0; rank < queues_.size(); ++rank) {
    const int64_t since =
        unordered_[rank].empty() ? 0 : ranks_[rank].enqueued - unordered_[rank].front().enqueued;
    if (std::ssize(queues_[rank]) <= since) return false;
  }
  return true;
}

std::optional<Response> Coordinator::next(Clock::time_point now) {
  if (Response response = is_overdue() ? Response{} : take_unordered(now);
      !response.requests.empty()) {
    ++unordered_in_a_row_;
    return response;
  }
  unordered_in_a_row_ = 0;
  for (auto entry = retired_.begin(); entry != retired_.end(); ++entry) {
    if (entry->second < queues_.size()) continue;
    return Response{Response::Type::kDrop,
                    {Request{.service = retired_.extract(entry).key(), .rank = -1}}};
  }
  if (!absent().empty()) return std::nullopt;

  RequestKind weakest = RequestKind::kLeave;
  bool leaving = false;
  bool unanimous = true;
  for (const auto& queue : queues_) {
    weakest = std::min(weakest, queue.front().kind);
    leaving = leaving || queue.front().kind == RequestKind::kLeave;
    unanimous = unanimous && same_call(queue.front(), queues_[0].front());
  }
  if (!unanimous && (weakest >= RequestKind::kSyncPoint ||
                     (weakest == RequestKind::kUserCollective && leaving))) {
    return Response{Response::Type::kConflict, {Request{.label = describe_conflict(), .rank = -1}}};
  }
  const bool work = weakest == RequestKind::kWork || weakest == RequestKind::kCollective;
  return take_heads(queues_, weakest, work ? Response::Type::kRound : Response::Type::kFences);
}

std::vector<int> Coordinator::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(queues_); ++rank) {
    if (queues_[rank].empty()) ranks.push_back(rank);
  }
  return ranks;
}

std::string Coordinator::describe_conflict() const {
  std::map<std::string, std::vector<int>> ranks_by_action;
  for (const auto& queue : queues_) {
    const Request& request = queue.front();
    std::string action =
        request.kind == RequestKind::kLeave ? "exited" : concat("called ", request.label);
    const bool several_models = std::any_of(queues_.begin(), queues_.end(), [&](const auto& other) {
      return other.front().label == request.label && other.front().service != request.service;
    });
    if (several_models) action += concat(" for prepared model number ", request.service);
    ranks_by_action[action].push_back(job_ranks_[request.rank]);
  }
  std::vector<std::string> parts;
  parts.reserve(ranks_by_action.size());
  for (const auto& [action, ranks] : ranks_by_action) {
    parts.push_back(concat(name_ranks(ranks), " ", action));
  }
  return concat(join_words(parts, "while"),
                "; all ranks must make the same collective calls, in the same order");
}

}  // namespace aliquot
