#pragma once

#include <functional>
#include <map>
#include <set>

#include "comm/stall_inspector.h"

namespace aliquot {

/// One rank's part in the protocol of [Note: negotiation]. It talks only to its neighbours in the
/// RankTree, and has no thread, lock or clock of its own.
class Negotiator {
 public:
  /// Must deliver the messages to each rank in order, and must not call back.
  using Send = std::function<void(int to, const std::string& message)>;

  /// Errors call the ranks by `job_ranks`.
  Negotiator(int rank, const std::vector<int>& job_ranks, Send send);

  void submit(Request request, bool unordered);
  /// A coalesced request has been waited for long enough, and other ranks may never make it.
  void urge();
  /// Leads to a kDrop once all ranks have retired the service.
  void retire(int service);
  /// Leads to a kLaunchSlot once `count` ranks have asked for one with this key.
  void ask_for_launch_slot(const std::string& key, int count);
  /// From now on `count_idle` is told of all this rank's waits.
  void expect_idle_reports() { reports_idle_ = true; }
  /// Counts the threads of this rank that wait, in any group, while nothing happens there.
  void count_idle(int change);
  /// Asks who is holding up the job; see `suspects`.
  void inquire();
  /// Ends the job on all ranks. The first cause stands.
  void fail(const std::string& cause);

  void receive(int from, const std::string& message);

  /// The next response to carry out. Ranks that differ are given theirs only when rank 0 asks, so
  /// that the requests made meanwhile share one.
  std::optional<Response> next(Clock::time_point now);
  /// False only if `next` would give nothing.
  bool may_respond() const;
  /// When to call `next` again, if nothing comes before.
  std::optional<Clock::time_point> deadline() const;

  const std::optional<std::string>& failure() const { return failure_; }
  /// The latest answer to `inquire`, as the start of an error's message.
  const std::string& suspects() const { return suspects_; }
  /// How often all ranks have been found idle at once.
  int64_t standstills() const { return standstills_; }

 private:
  struct Message {
    enum class Type : uint8_t {
      // Towards rank 0.
      kProposal,
      kUrge,
      kRetire,
      kLaunchSlot,
      kIdle,
      kBusy,
      kInquire,
      kPong,
      // From rank 0.
      kResponse,
      /// A response after which the ranks merge their requests again.
      kAgreement,
      kStopMerging,
      kPing,
      kSuspects,
      kStandstill,
      // Either way.
      kFailure,
    };

    Type type = Type::kProposal;
    /// The ranks that it is from, or is for.
    RankSet ranks = {};
    std::string text = {};
    int number = 0;

    auto fields() { return std::tie(type, ranks, text, number); }
  };
  using enum Message::Type;

  /// What only rank 0 has.
  struct Root {
    explicit Root(const std::vector<int>& job_ranks)
        : coordinator(job_ranks), stall_inspector(job_ranks) {}

    Coordinator coordinator;
    StallInspector stall_inspector;
    /// The ranks have been told to stop merging, and the coordinator has all requests.
    bool negotiating = false;
    /// By key: the ranks that have asked for a launch slot that others have yet to ask for.
    std::map<std::string, RankSet> launch_slots;
  };

  RankSet subtree() const { return RankSet(tree_.subtree); }
  /// `from` is this rank or a child.
  void from_below(int from, const Message& message);
  void send_up(const Message& message);
  void at_root(const Message& message);
  /// Passes it on to the children that it is for, and acts on it if it is for this rank.
  void send_down(const Message& message);

  void propose(std::vector<Proposal> proposals);
  void start_negotiating();
  void respond(const Response& response, const RankSet& to, Message::Type type = kResponse);
  void report_idleness(int from, bool idle);
  void report_suspects();
  void record_failure(const std::string& cause, int from);
  std::string blame_parent() const;

  const RankTree tree_;
  const int size_;
  const int parent_job_rank_;
  const Send send_;
  Aggregator aggregator_{tree_};
  std::optional<Root> root_;
  std::deque<Response> responses_;

  /// The ranks of the subtree that have retired each service, or want each launch slot of all
  /// ranks.
  std::map<int, RankSet> retired_;
  std::map<std::string, RankSet> launching_;
  bool reports_idle_ = false;
  int idle_threads_ = 0;
  /// This rank if it is idle, and the children whose whole subtrees are.
  std::set<int> idle_;
  std::string user_collective_;
  std::string suspects_;
  int64_t standstills_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace aliquot
