#pragma once

#include <deque>
#include <optional>

#include "base/clock.h"
#include "comm/aggregator.h"

namespace aliquot {

/// Decides the order of a group's requests while its ranks differ; see [Note: negotiation]. Runs on
/// the group's rank 0. Not thread-safe.
class Coordinator {
 public:
  /// The longest that a coalesced request waits here for a rank. No request then waits for that
  /// rank again until it has made one itself.
  static constexpr std::chrono::seconds kPatience{1};

  /// A conflict calls the ranks by `job_ranks`.
  explicit Coordinator(std::vector<int> job_ranks)
      : job_ranks_(std::move(job_ranks)),
        ranks_(job_ranks_.size()),
        absent_(static_cast<int>(ranks_.size())) {}

  void add(const Proposal& proposal);

  std::optional<Response> next(Clock::time_point now = Clock::now());
  /// Whether `next` is worth its cost, which grows with the ranks.
  bool may_respond() const { return absent_ == 0 || unordered_ > 0 || yielding_; }
  /// While a coalesced request is held back: when to call `next` again, if nothing comes before.
  std::optional<Clock::time_point> deadline() const { return deadline_; }
  /// Whether it holds no request, and nothing that bears on the next.
  bool is_idle() const { return absent_ == std::ssize(ranks_) && !may_respond(); }

  /// The ranks that the next round is waiting for.
  std::vector<int> absent() const;

 private:
  struct Unordered {
    Request request;
    /// How many ordered requests its rank had enqueued by then.
    int64_t enqueued = 0;
  };
  struct RankState {
    std::deque<Request> queue;
    std::deque<Unordered> unordered;
    int64_t enqueued = 0;
    /// A coalesced request has waited for it in vain.
    bool away = false;

    bool is_at(RequestKind kind) const { return !queue.empty() && queue.front().kind == kind; }
    /// How many ordered requests it has enqueued since its oldest unordered one.
    int64_t since() const { return unordered.empty() ? 0 : enqueued - unordered.front().enqueued; }
  };

  void enqueue(RankState& rank, Request request, bool unordered);
  Request take_head(RankState& rank);
  /// The unordered requests that some rank has made, but only after another one.
  std::vector<const Request*> asked_later() const;
  Response take_unordered(Clock::time_point now);
  /// Whether the queues' heads have waited long enough behind unordered requests that came later.
  bool is_overdue() const;
  Response take_heads(RequestKind kind);
  Response interrupt();
  Response conflict() const;

  std::vector<int> job_ranks_;
  std::vector<RankState> ranks_;
  /// How many of the ordered queues are empty, and how many unordered requests wait.
  int absent_;
  int64_t unordered_ = 0;
  std::optional<Clock::time_point> deadline_;
  int unordered_in_a_row_ = 0;
  /// Since the last sync point, a yielding one has given way to a subgroup's collective. A rank may
  /// then be waiting in one whose fence is gone, so the yielding ones are all dropped at once.
  bool yielding_ = false;
};

}  // namespace aliquot
