#include "comm/request.h"

#include <map>
#include <utility>

#include "comm/rank_tree.h"

namespace aliquot {

bool same_call(const Request& a, const Request& b) {
  return a.kind == b.kind && a.service == b.service && a.label == b.label;
}

int count_ranks(std::span<const Request> requests) {
  int count = 0;
  for (const Request& request : requests) count += request.ranks.size();
  return count;
}

std::vector<Request> merge_equal(std::vector<Request> requests) {
  const auto less = [](const Request* a, const Request* b) {
    return std::tie(a->kind, a->service, a->label, a->payload, a->position) <
           std::tie(b->kind, b->service, b->label, b->payload, b->position);
  };
  std::map<const Request*, size_t, decltype(less)> firsts(less);
  for (size_t i = 0; i < requests.size(); ++i) {
    if (i > 0) add_terms(requests.front().sums, std::exchange(requests[i].sums, {}));
    const auto [first, fresh] = firsts.try_emplace(&requests[i], i);
    if (!fresh) requests[first->second].ranks |= std::exchange(requests[i].ranks, {});
  }
  std::erase_if(requests, [](const Request& request) { return request.ranks.empty(); });
  return requests;
}

Response respond_to_heads(std::vector<Request> requests) {
  const RequestKind kind = requests.front().kind;
  if (kind == RequestKind::kInterrupt)
    return {Response::Type::kInterrupt, {std::ranges::min(requests, {}, &Request::payload)}};
  const bool work = kind == RequestKind::kWork || kind == RequestKind::kCollective;
  return {work ? Response::Type::kRound : Response::Type::kFences, std::move(requests)};
}

bool keeps_launch_order(std::span<const Request> requests, int size) {
  const int64_t position = requests.front().position;
  const auto there = [&](const Request& request) { return request.position == position; };
  return position != kNoPosition && std::ranges::all_of(requests, there) &&
         (position == kAnyPosition || count_ranks(requests) == size);
}

}  // namespace aliquot
