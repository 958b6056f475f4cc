// The ranks' Negotiators on one thread, whose messages arrive in an order that a seed decides.
#pragma once

#include <random>

#include "comm/negotiator.h"

namespace aliquot {

class SimulatedJob {
 public:
  /// A rank goes on from a sync point, or from a request that is `awaited`, once all its requests
  /// have been served.
  struct Step {
    Request request;
    bool unordered = false;
    bool awaited = false;
  };
  using Program = std::vector<Step>;
  /// What a rank has sent and received.
  struct Load {
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  SimulatedJob(int size, unsigned seed) : loads(size), random_(seed), places_(size) {
    const std::vector<int> ranks = first_ranks(size);
    for (const int rank : ranks) {
      negotiators.emplace_back(rank, ranks, [this, rank](int to, const std::string& message) {
        for (const int end : {rank, to})
          loads[end] = {loads[end].messages + 1, loads[end].bytes + std::ssize(message)};
        places_[to].inbox[rank].push_back(message);
        events_.emplace_back(to, rank);
      });
    }
  }

  /// Runs until no rank can go on, and gives whether all came to their programs' ends.
  bool run(const std::function<const Program&(int rank)>& program_of) {
    for (int rank = 0; rank < std::ssize(places_); ++rank) {
      places_[rank].next = 0;
      events_.emplace_back(rank, rank);
    }
    while (!events_.empty()) {
      std::swap(events_[random_() % events_.size()], events_.back());
      const auto [rank, from] = events_.back();
      events_.pop_back();
      Place& place = places_[rank];
      const Program& program = program_of(rank);
      if (from != rank) {
        negotiators[rank].receive(from, place.inbox[from].front());
        place.inbox[from].pop_front();
      } else if (place.next < program.size()) {
        const Step& step = program[place.next++];
        negotiators[rank].submit(step.request, step.unordered);
        ++place.unserved;
        place.waiting = step.awaited || step.request.kind == RequestKind::kSyncPoint;
        if (!place.waiting) events_.emplace_back(rank, rank);
      }
      take_responses(rank);
    }
    return std::ranges::all_of(places_, [](const Place& place) { return place.unserved == 0; });
  }

  std::deque<Negotiator> negotiators;
  std::vector<Load> loads;
  std::function<void(int rank, const Response&)> on_response = [](int, const Response&) {};

 private:
  struct Place {
    std::map<int, std::deque<std::string>> inbox;
    size_t next = 0;
    int unserved = 0;
    bool waiting = false;
  };

  void take_responses(int rank) {
    Place& place = places_[rank];
    while (const std::optional<Response> response = negotiators[rank].next({})) {
      on_response(rank, *response);
      for (const Request& request : response->requests)
        place.unserved -= request.ranks.contains(rank) ? 1 : 0;
    }
    if (place.unserved == 0 && std::exchange(place.waiting, false))
      events_.emplace_back(rank, rank);
  }

  std::mt19937 random_;
  std::vector<Place> places_;
  /// A rank, and the one whose message it is to take; or itself, for its program's next step.
  std::vector<std::pair<int, int>> events_;
};

}  // namespace aliquot
