#pragma once

#include <deque>

#include "comm/rank_tree.h"
#include "comm/request.h"

namespace aliquot {

/// What some ranks have each asked for next: one call, with their distinct payloads.
struct Proposal {
  std::vector<Request> requests = {};
  bool unordered = false;

  auto fields() { return std::tie(requests, unordered); }
};

/// Merges the proposals of one rank and of its children, for as long as they are alike; see [Note:
/// negotiation]. Whatever it does, each rank's requests come out in the order in which they went
/// in. Not thread-safe.
class Aggregator {
 public:
  explicit Aggregator(const RankTree& tree);

  /// `from` is this rank or a child. Gives what is now ready for the parent.
  std::vector<Proposal> add(int from, Proposal proposal);

  bool is_merging() const { return merging_; }
  /// Gives all that it holds. Proposals then pass straight through, until `resume`.
  std::vector<Proposal> stop_merging();
  void resume() { merging_ = true; }

 private:
  struct Source {
    Range ranks;
    std::deque<Proposal> waiting = {};
  };

  bool heads_differ() const;

  std::vector<Source> sources_;
  bool merging_ = true;
};

}  // namespace aliquot
