#include "comm/aggregator.h"

#include <iterator>

namespace aliquot {
namespace {

/// Unordered requests that differ may be the same ones in another order, or one rank's alone.
bool can_merge(const Proposal& a, const Proposal& b) {
  return a.unordered == b.unordered && same_call(a.requests.front(), b.requests.front()) &&
         (!a.unordered || a.requests.front().payload == b.requests.front().payload);
}

}  // namespace

Aggregator::Aggregator(const RankTree& tree) : sources_{{{tree.rank(), tree.rank() + 1}}} {
  for (const Range child : tree.children) sources_.push_back({child});
}

bool Aggregator::heads_differ() const {
  const Proposal* first = nullptr;
  for (const Source& source : sources_) {
    if (source.waiting.empty()) continue;
    if (first == nullptr) first = &source.waiting.front();
    if (!can_merge(*first, source.waiting.front())) return true;
  }
  return false;
}

std::vector<Proposal> Aggregator::add(int from, Proposal proposal) {
  Source& source = *std::ranges::find(sources_, from, [](auto& each) { return each.ranks.begin; });
  const bool partial = count_ranks(proposal.requests) < source.ranks.size();
  const bool urgent = proposal.unordered && sources_.size() > 1 &&
                      proposal.requests.front().kind != RequestKind::kCoalesced;
  source.waiting.push_back(std::move(proposal));
  if (!merging_ || partial || urgent || heads_differ()) return stop_merging();
  if (std::ranges::any_of(sources_, [](auto& each) { return each.waiting.empty(); })) return {};

  // The queue that was empty is so again, and no second merge can be ready.
  std::vector<Proposal> ready{{{}, source.waiting.front().unordered}};
  std::vector<Request> requests;
  for (Source& each : sources_) {
    std::ranges::move(each.waiting.front().requests, std::back_inserter(requests));
    each.waiting.pop_front();
  }
  ready.front().requests = merge_equal(std::move(requests));
  if (heads_differ()) std::ranges::move(stop_merging(), std::back_inserter(ready));
  return ready;
}

std::vector<Proposal> Aggregator::stop_merging() {
  merging_ = false;
  std::vector<Proposal> all;
  for (Source& source : sources_) {
    std::ranges::move(source.waiting, std::back_inserter(all));
    source.waiting.clear();
  }
  return all;
}

}  // namespace aliquot
