// [Note: negotiation]
// Ranks may take different paths through a model, so none calls a ZeRO collective directly. As in
// Horovod, a rank *enqueues* a Request and goes on. The requests become one sequence of Responses,
// which every rank's worker thread carries out.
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
//
// Requests go up a RankTree and responses come down it. While the ranks *agree*, each rank merges
// its children's requests with its own (see Aggregator), so a request costs a rank six messages at
// most, in a job of any size. Once they differ, requests go unmerged to rank 0's Coordinator, until
// the next sync point.
#pragma once

#include <span>
#include <string>

#include "base/rank_set.h"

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
  /// when served for all at once. It is held back for them a while.
  kCoalesced,
  /// Only for an unordered request, which gives the rank's waiting requests `kNoPosition`.
  kDisplace,
};

/// The positions that are no place in a rank's sequence of launches; see [Note: launch order].
inline constexpr int64_t kAnyPosition = -1;
inline constexpr int64_t kNoPosition = -2;

struct Request {
  RequestKind kind = RequestKind::kWork;
  /// The Service that does the work, or the model that a fence is about.
  int service = 0;
  /// For a fence, the call as users know it: "optimizer.step()". Work may use it as it likes.
  std::string label = {};
  std::string payload = {};
  /// The ranks that have made it. The Sequencer fills it in.
  RankSet ranks = {};
  /// For a sync point: numbers to add up over the ranks. Of requests that have been merged, the
  /// first has the sums so far.
  std::vector<double> sums = {};
  int64_t position = kAnyPosition;

  auto fields() { return std::tie(kind, service, label, payload, ranks, sums, position); }
};

struct Response {
  enum class Type : uint8_t {
    kRound,
    /// Unordered requests.
    kUnordered,
    /// Releases fences.
    kFences,
    /// Takes every rank's fence away, for the handler of the one request's service to run.
    kInterrupt,
    /// No rank needs the service of the one request any more.
    kDrop,
    /// The ranks cannot go on; the label of the one request says why.
    kConflict,
    /// The ranks of the one request may launch the call that its label names.
    kLaunchSlot,
  };

  Type type = Type::kRound;
  /// Distinct, and in the order of their first ranks. No rank is in two.
  std::vector<Request> requests = {};

  auto fields() { return std::tie(type, requests); }
};

/// Whether two requests have one kind, service and label.
bool same_call(const Request& a, const Request& b);

/// How many ranks have made `requests`.
int count_ranks(std::span<const Request> requests);

/// Joins the requests that differ only in their ranks, and leaves all sums with the first. They
/// must be in the order of their first ranks.
std::vector<Request> merge_equal(std::vector<Request> requests);

/// The response that serves these requests from the heads of the queues, which are of one kind.
Response respond_to_heads(std::vector<Request> requests);

/// Whether the workers of a group of `size` may launch on its communicator to serve `requests`;
/// see [Note: launch order].
bool keeps_launch_order(std::span<const Request> requests, int size);

}  // namespace aliquot
