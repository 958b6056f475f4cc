// One rank's end of [Note: negotiation]. Its worker thread carries out rank 0's responses, so a
// rank serves exchanges that it has no use for itself, whatever its training thread is doing.
//
// [Note: launch order]
// On one device, NCCL calls on all communicators must be launched one at a time, and in the same
// order as on the other devices. So a child group that works on accelerators has its responses
// carried out by the root group's worker. Any other thread launches in a *launch slot*, between two
// responses; see `launch_in_order`.
#pragma once

#include <any>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "base/home_process.h"
#include "comm/alarm.h"
#include "comm/control_channel.h"
#include "comm/coordinator.h"
#include "comm/stall_inspector.h"

namespace aliquot {

/// Does one model's exchanges, on the worker thread.
class Service {
 public:
  virtual ~Service() = default;
  /// Every rank is given the same `requests`. `attachment` came with this rank's, if it has one.
  virtual void serve(std::span<const Request> requests, const std::any& attachment) = 0;
};

/// A thread that waits for other ranks calls `check` now and then. If it throws, the job ends.
void set_interrupt_check(void (*check)());
void check_interrupt();

/// All members may be called from any thread. After a failure, every wait throws. The sequencers of
/// a root group and of its children fail together.
class Sequencer final : private ControlChannel::Listener {
 public:
  /// The progress of one request, like c10d::Work.
  struct Work {
    std::any attachment;
    bool done = false;
    /// For a sync point that all ranks reached: their payloads.
    std::vector<std::string> payloads = {};
    /// For a fence that was taken away: the service whose handler the waiting thread must run.
    std::optional<int> interrupted_for = std::nullopt;
  };
  using WorkHandle = std::shared_ptr<Work>;

  /// Whose worker carries out a child group's responses; see [Note: launch order].
  enum class Worker : uint8_t { kOwn, kJobs };

  /// A child group is given the root group's sequencer as `job`, and must last as long as that.
  Sequencer(int rank, std::vector<int> job_ranks, std::unique_ptr<ControlChannel> control,
            Sequencer* job = nullptr, Worker worker = Worker::kOwn);
  ~Sequencer() override { stop(); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// By rank: its job rank, by which errors call it.
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  Alarm& alarm() { return uses_jobs_worker_ ? job_.alarm_ : alarm_; }

  /// The service lives until every rank has retired it, as the others may still read from it.
  void add_service(int id, std::shared_ptr<Service> service);
  void retire_service(int id);
  /// What a training thread does when it is interrupted for service `id`. Null removes it.
  void on_interrupt(int id, std::function<void()> handler);
  /// Runs that handler. Ends the job if there is none, as the other ranks are in theirs.
  void handle_interrupt(int id);

  /// Adds a request to this rank's queue. Does not wait.
  WorkHandle enqueue(Request request, std::any attachment = {}) {
    return submit({kEnqueue, std::move(request)}, std::move(attachment));
  }
  /// Asks for work that changes no state, ahead of the queues. Does not wait.
  WorkHandle enqueue_unordered(Request request, std::any attachment = {}) {
    return submit({kEnqueueUnordered, std::move(request)}, std::move(attachment));
  }

  /// Completes a Work that a service has made itself, for a thread to wait on.
  void complete(const WorkHandle& handle);
  bool done(const WorkHandle& handle);
  /// Waits until this rank's queue is empty. No round can then run until it enqueues again.
  void drain(Seconds timeout, std::string_view what);
  /// Throws if the job has failed or `timeout` passes, naming the rank at fault and `what`.
  /// Gives false only if it `may_give_up`; see `wait_unless_stuck`.
  bool wait(const WorkHandle& handle, Seconds timeout, std::string_view what,
            bool may_give_up = false);
  /// As `wait`, but gives false if the job has child groups and all ranks wait for each other.
  bool wait_unless_stuck(const WorkHandle& handle, Seconds timeout, std::string_view what) {
    return wait(handle, timeout, what, true);
  }

  /// Waits until `count` of the job's ranks have called this with `key`, and calls `launch` on this
  /// thread. On all of them it falls between the same two responses. The root group's worker pauses
  /// meanwhile, so `launch` must not wait for it. Throws as `wait` does. If the job has already
  /// ended, there is no order to keep, and it calls `launch` at once.
  void launch_in_order(const std::string& key, int count, Seconds timeout, std::string_view what,
                       const std::function<void()>& launch);

  /// Ends the job on all ranks. The first cause stands.
  void abandon(const std::string& cause);
  bool failed();

  /// Serves the other ranks until all are leaving, one needs this rank's training thread, or none
  /// has asked for anything for `timeout`. Then stops the threads, the child groups' too.
  void leave(Seconds timeout);

 private:
  /// What the ranks' Sequencers send each other over a ControlChannel.
  struct Message {
    enum class Type : uint8_t {
      // To rank 0.
      kEnqueue,
      kEnqueueUnordered,
      kRetire,
      kInquire,
      kPong,
      kIdle,
      kBusy,
      kLaunchSlot,
      kChildResponse,
      // From rank 0.
      kResponse,
      kPing,
      kSuspects,
      kStandstill,
      // Either way.
      kFailure,
    };

    Type type = Type::kEnqueue;
    Request request = {};
    Response response = {};
    /// For kLaunchSlot: how many ranks make the call.
    int count = 0;

    auto fields() { return std::tie(type, request, response, count); }
  };

  using enum Message::Type;
  class IdleReporter;
  using Lock = std::unique_lock<std::mutex>;
  /// How long to let a message that is already on its way arrive.
  static constexpr std::chrono::milliseconds kGrace{500};

  void tell_rank_0(const Message& message);
  std::vector<Sequencer*> children();
  void on_message(int from, const std::string& message) override;
  void on_closed(int from) override;
  WorkHandle submit(const Message& message, std::any attachment);
  void stop();
  void work();
  void end_work(const std::string& cause);
  void carry_out(const Response& response, Lock& lock);
  void hand_to_job(Response response, Lock& lock);
  void carry_out_for_child(const Response& response, Lock& lock);
  void grant_launch_slot(const std::string& key, Lock& lock);
  /// Lets the worker go on after `hand_to_job` or `grant_launch_slot`.
  void resume();

  // Called with the lock held.
  void send(int to, const Message& message);
  void process(int from, Message message);
  void report_suspects();
  void match_launch_slot(Request request, int count);
  std::optional<Response> next_response();
  void record_failure(const std::string& cause);
  void await(const WorkHandle& handle, Clock::time_point deadline, IdleReporter& reporter,
             Lock& lock);

  /// The root group's sequencer, which may be this one. No thread holds two sequencers' locks.
  Sequencer& job_;
  const std::vector<int> job_ranks_;
  const int rank_;
  const int size_;
  const HomeProcess home_;
  const bool uses_jobs_worker_;
  const std::unique_ptr<ControlChannel> control_;
  Alarm alarm_;

  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable progress_;
  std::map<int, std::shared_ptr<Service>> services_;
  std::map<int, std::function<void()>> interrupt_handlers_;
  std::deque<WorkHandle> enqueued_;
  std::deque<WorkHandle> unordered_;
  std::deque<Response> responses_;
  int64_t responses_done_ = 0;
  std::optional<std::string> failure_;
  /// Rank 0's latest answer to "who is holding us up?".
  std::optional<std::string> suspects_;
  bool working_ = true;
  bool serving_ = false;
  /// The worker waits while another thread carries out its response.
  bool paused_ = false;

  // The root group only.
  std::vector<Sequencer*> children_;
  std::multimap<std::string, WorkHandle> launch_slots_;
  std::atomic<bool> has_children_ = false;
  /// How often all ranks have been found waiting at once.
  std::atomic<int64_t> standstills_ = 0;

  // Rank 0 only.
  Coordinator coordinator_;
  /// By key: the ranks that have asked for a launch slot that others have yet to ask for.
  std::map<std::string, std::vector<Request>> awaiting_launch_;
  StallInspector stall_inspector_;

  std::thread worker_;
};

}  // namespace aliquot
