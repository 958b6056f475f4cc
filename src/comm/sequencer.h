// One rank's end of [Note: negotiation]. Its worker thread carries out the responses, so a rank
// serves exchanges that it has no use for itself, whatever its training thread is doing.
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
#include "comm/channel.h"
#include "comm/negotiator.h"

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
/// The calling thread is the engine's own, and the program may be busy while it waits. So its waits
/// neither look for interrupts nor count the rank as idle.
void mark_engine_thread();

/// All members may be called from any thread. After a failure, every wait throws. The sequencers of
/// a root group and of its children fail together.
class Sequencer final : private Channel::Listener {
 public:
  /// The progress of one request, like c10d::Work.
  struct Work {
    std::any attachment;
    bool done = false;
    bool unordered = false;
    /// For a sync point that all ranks reached: their distinct payloads, and the totals.
    std::vector<RankValue<std::string>> payloads = {};
    std::vector<double> sums = {};
    /// For a fence that was taken away: the service whose handler the waiting thread must run.
    std::optional<int> interrupted_for = std::nullopt;
  };
  using WorkHandle = std::shared_ptr<Work>;

  /// `control` links this rank to its neighbours in the RankTree. A child group is given the root
  /// group's sequencer as `job`, and must last as long as that.
  Sequencer(int rank, std::vector<int> job_ranks, std::unique_ptr<Channel> control,
            Sequencer* job = nullptr);
  ~Sequencer() override { stop(); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// By rank: its job rank, by which errors call it.
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  Alarm& alarm() { return alarm_; }

  /// The service lives until every rank has retired it, as the others may still read from it.
  void add_service(int id, std::shared_ptr<Service> service);
  void retire_service(int id);
  /// What a training thread does when it is interrupted for service `id`. Null removes it.
  void on_interrupt(int id, std::function<void()> handler);
  /// Runs that handler. Ends the job if there is none, as the other ranks are in theirs.
  void handle_interrupt(int id);

  /// Adds a request to this rank's queue. Does not wait.
  WorkHandle enqueue(Request request, std::any attachment = {}) {
    return submit(std::move(request), false, std::move(attachment));
  }
  /// Asks for work that changes no state, ahead of the queues. Does not wait.
  WorkHandle enqueue_unordered(Request request, std::any attachment = {}) {
    return submit(std::move(request), true, std::move(attachment));
  }

  /// Completes a Work that the caller has made itself, for a thread to wait on.
  void complete(Work& work);
  /// Counts transfers that no response has asked for, during which this rank is not idle.
  void count_transfers(int change);
  bool done(const WorkHandle& handle);
  /// The last request in this rank's queue; null if that is empty.
  WorkHandle last_enqueued();
  /// Waits until this rank's queue is empty. No round can then run until it enqueues again.
  void drain(Seconds timeout, std::string_view what);
  /// Throws if the job has failed or `timeout` passes, naming the rank at fault and `what`.
  void wait(const WorkHandle& handle, Seconds timeout, std::string_view what) {
    wait_as(Waiter::kPatient, handle, timeout, what);
  }
  /// As `wait`, but gives false if the job has child groups and all ranks wait for each other.
  bool wait_unless_stuck(const WorkHandle& handle, Seconds timeout, std::string_view what) {
    return wait_as(Waiter::kUnlessStuck, handle, timeout, what);
  }

  /// Waits until `count` of the job's ranks have called this with `key`, and calls `launch` on this
  /// thread. On all of them it falls between the same two responses. The root group's worker pauses
  /// meanwhile, so `launch` must not wait for it. Throws as `wait` does. If the job has already
  /// ended, there is no order to keep, and it calls `launch` at once.
  void launch_in_order(const std::string& key, int count, Seconds timeout, std::string_view what,
                       const std::function<void()>& launch);

  /// Ends the job on all ranks. The first cause stands.
  void abandon(const std::string& cause);
  std::optional<std::string> failure();
  bool failed() { return failure().has_value(); }

  /// Serves the other ranks until all are leaving, one needs this rank's training thread, or none
  /// has asked for anything for `timeout`. Then stops the threads, the child groups' too.
  void leave(Seconds timeout);

 private:
  enum class Waiter : uint8_t { kPatient, kUnlessStuck };
  class IdleReporter;
  using Lock = std::unique_lock<std::mutex>;
  /// How long to let a message that is already on its way arrive.
  static constexpr std::chrono::milliseconds kGrace{500};

  /// Calls `change` with the negotiator, under the lock, and wakes the threads that it concerns.
  void negotiate(const std::function<void(Negotiator&)>& change);
  std::vector<Sequencer*> children();
  Channel::Body on_message(int from, const std::string& message) override;
  void on_closed(int from) override;
  WorkHandle submit(Request request, bool unordered, std::any attachment);
  bool wait_as(Waiter waiter, const WorkHandle& handle, Seconds timeout, std::string_view what);
  void stop();
  void work();
  void end_work(const std::string& cause);
  void carry_out(const Response& response, Lock& lock);
  void grant_launch_slot(const std::string& key, Lock& lock);
  /// Lets the worker go on after `grant_launch_slot`.
  void resume();

  // Called with the lock held.
  const std::optional<std::string>& cause_of_failure() const { return negotiator_.failure(); }
  void record_failure(const std::string& cause);
  void wake();
  void await(const WorkHandle& handle, Clock::time_point deadline, IdleReporter& reporter,
             Lock& lock);

  /// The root group's sequencer, which may be this one. No thread holds two sequencers' locks.
  Sequencer& job_;
  const std::vector<int> job_ranks_;
  const int rank_;
  const int size_;
  const HomeProcess home_;
  const std::unique_ptr<Channel> control_;
  Alarm alarm_;

  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable progress_;
  Negotiator negotiator_;
  std::map<int, std::shared_ptr<Service>> services_;
  std::map<int, std::function<void()>> interrupt_handlers_;
  std::deque<WorkHandle> enqueued_;
  std::deque<WorkHandle> unordered_;
  int64_t responses_done_ = 0;
  bool working_ = true;
  /// The response that is being carried out, and other transfers.
  int transfers_ = 0;
  /// The worker waits while another thread has a launch slot.
  bool paused_ = false;

  // The root group only.
  std::vector<Sequencer*> children_;
  std::multimap<std::string, WorkHandle> launch_slots_;
  std::atomic<bool> has_children_ = false;
  /// The negotiator's count, for threads that hold another sequencer's lock.
  std::atomic<int64_t> standstills_ = 0;

  std::thread worker_;
};

}  // namespace aliquot
