// [Note: negotiation]
// Ranks may take different paths through a model, so none calls a collective directly. As in
// Horovod, a rank *enqueues* a Request and goes on. Rank 0's Coordinator turns the requests into
// one sequence of Responses, which every rank's worker thread carries out.
//
// Each rank has a queue, of work and of *fences*: places where it has no work, such as a barrier.
// Once no queue is empty, the work at their heads makes a *reduction round*, which ranks with a
// fence at the head sit out. When all heads are fences, those of the lowest RequestKind are
// released. Rounds thus depend on each rank's program and never on timing, and so do the sums.
//
// An *unordered* request changes no state (it reads other ranks' shards, say) and skips the queues.
// A *sync point* is a fence that all ranks enqueue, and that all-gathers their payloads. A rank
// that alone needs the others' training threads *interrupts* them at whatever sync points they are
// waiting in: all run a service's handler together, and the others then enqueue their fences again.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"

namespace aliquot {

/// Work, then the fences in the order in which they are released.
enum class RequestKind : uint8_t {
  /// An exchange in which every rank's worker takes part.
  kWork,
  /// Keeps this rank's later work behind the earlier work of the others.
  kFence,
  /// An optional sync point at a place that the program did not choose, which gives way to all of
  /// the fences below.
  kYieldingSyncPoint,
  /// The rank is entering a collective of the user's that involves only some ranks.
  kUserSubgroupCollective,
  /// Interrupts the other ranks' sync points. Of several, the one with the least payload is taken.
  kInterrupt,
  /// An optional sync point: it succeeds if all ranks happen to be at it, and is otherwise dropped.
  kOptionalSyncPoint,
  /// The rank is entering a collective of the user's, and has no work until that is over.
  kUserCollective,
  /// A sync point. Ranks that wait at different ones are a conflict.
  kSyncPoint,
  /// Work that all ranks must enqueue alike. Until they have, it waits as a sync point does.
  kCollective,
  /// The process is ending.
  kLeave,
  /// Only for an unordered request that the other ranks are likely to make too, and that costs less
  /// when served for all at once. The Coordinator holds it back for them a while.
  kCoalesced,
};

struct Request {
  RequestKind kind = RequestKind::kWork;
  /// The Service that does the work, or the model that a fence is about.
  int service = 0;
  /// For a fence, the call as users know it: "optimizer.step()". Work may use it as it likes.
  std::string label = {};
  std::string payload = {};
  int rank = 0;

  auto fields() { return std::tie(kind, service, label, payload, rank); }
};

struct Response {
  enum class Type : uint8_t {
    kRound,
    /// Unordered requests, at most one from each rank.
    kUnordered,
    /// Releases fences.
    kFences,
    /// Takes every rank's fence away, for the handler of the one request's service to run.
    kInterrupt,
    /// No rank needs the service of the one request any more.
    kDrop,
    /// The ranks cannot go on; the label of the one request says why.
    kConflict,
    /// The rank of the one request may launch the call that its label names.
    kLaunchSlot,
  };

  Type type = Type::kRound;
  /// In rank order, and at most one from each rank.
  std::vector<Request> requests = {};
  /// The job ranks of the child group that decided it, if the root group only passes it on.
  std::vector<int> child = {};

  auto fields() { return std::tie(type, requests, child); }
};

/// The ranks from 0 to `count` - 1.
std::vector<int> first_ranks(int count);
/// The index of `rank` in `ranks`.
int rank_among(const std::vector<int>& ranks, int rank);

/// Decides the order of a group's requests; see [Note: negotiation]. Runs on the group's rank 0.
/// Not thread-safe.
class Coordinator {
 public:
  /// The longest that a coalesced request waits for a rank. No request then waits for that rank
  /// again until it has made one itself.
  static constexpr std::chrono::seconds kPatience{2};

  /// A conflict calls the ranks by `job_ranks`.
  explicit Coordinator(std::vector<int> job_ranks)
      : job_ranks_(std::move(job_ranks)), ranks_(job_ranks_.size()) {}

  void enqueue(Request request);
  void enqueue_unordered(Request request);
  void retire(int service) { ++retired_[service]; }

  std::optional<Response> next(Clock::time_point now = Clock::now());
  /// While a coalesced request is held back: when to call `next` again, if nothing comes before.
  std::optional<Clock::time_point> deadline() const { return deadline_; }

  /// The ranks that the next round is waiting for.
  std::vector<int> absent() const;
  /// The label of the user's collective that `rank` may be stuck in, if that was its last request.
  const std::string& last_user_collective(int rank) const { return ranks_[rank].user_collective; }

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
    std::string user_collective;

    bool is_at(RequestKind kind) const { return !queue.empty() && queue.front().kind == kind; }
    /// How many ordered requests it has enqueued since its oldest unordered one.
    int64_t since() const { return unordered.empty() ? 0 : enqueued - unordered.front().enqueued; }
  };

  /// The ranks that have yet to reach the place where `rank` made its oldest unordered request.
  std::vector<int> lagging_behind(int rank) const;
  bool is_asked_later(const Request& request) const;
  Response take_unordered(Clock::time_point now);
  /// Whether the queues' heads have waited long enough behind unordered requests that came later.
  bool is_overdue() const;
  Response interrupt();
  Response conflict() const;
  std::string describe_conflict() const;

  std::vector<int> job_ranks_;
  std::vector<RankState> ranks_;
  std::optional<Clock::time_point> deadline_;
  std::map<int, size_t> retired_;
  int unordered_in_a_row_ = 0;
  /// Since the last sync point, a yielding one has given way to a subgroup's collective. A rank may
  /// then be waiting in one whose fence is gone, so the yielding ones are all dropped at once.
  bool yielding_ = false;
};

/// Whether two requests have one kind, service and label.
bool same_call(const Request& a, const Request& b);

}  // namespace aliquot
