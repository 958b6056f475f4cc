#include "comm/sequencer.h"

#include <algorithm>
#include <utility>

#include "base/codec.h"
#include "base/transformed.h"

namespace aliquot {
namespace {

constexpr auto kInterruptPeriod = std::chrono::milliseconds(100);
constexpr Seconds kLongestInquiry{2};

std::atomic<void (*)()> interrupt_check = nullptr;

Clock::time_point after(Clock::time_point start, Seconds span) {
  constexpr Seconds kForever{1e9};
  return start + std::chrono::duration_cast<Clock::duration>(std::min(span, kForever));
}

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check = check;
}

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

/// Lasts for one wait. Where ranks wait in different groups, no one queue shows who is holding up
/// the job, so each tells the root group's rank 0 when it is idle. It is used without any lock.
class Sequencer::IdleReporter {
 public:
  IdleReporter(Sequencer& job, bool may_give_up) : job_(job), may_give_up_(may_give_up) {}
  IdleReporter(const IdleReporter&) = delete;
  IdleReporter& operator=(const IdleReporter&) = delete;
  ~IdleReporter() { report(false); }

  void report(bool idle) {
    if (idle == idle_ || !job_.has_children_) return;
    idle_ = idle;
    standstills_ = job_.standstills_;
    job_.tell_rank_0({idle ? kIdle : kBusy});
  }
  bool gives_up() const { return may_give_up_ && idle_ && job_.standstills_ != standstills_; }

 private:
  Sequencer& job_;
  bool may_give_up_;
  bool idle_ = false;
  int64_t standstills_ = 0;
};

Sequencer::Sequencer(int rank, std::vector<int> job_ranks, std::unique_ptr<ControlChannel> control,
                     Sequencer* job, Worker worker)
    : job_(job != nullptr ? *job : *this),
      job_ranks_(std::move(job_ranks)),
      rank_(rank),
      size_(static_cast<int>(job_ranks_.size())),
      uses_jobs_worker_(worker == Worker::kJobs),
      control_(std::move(control)),
      coordinator_(rank == 0 ? job_ranks_ : std::vector<int>()),
      stall_inspector_(rank == 0 ? size_ : 0) {
  control_->start(*this);
  worker_ = std::thread([this] { work(); });
  if (job == nullptr) return;
  Lock lock(job_.mutex_);
  job_.children_.push_back(this);
  job_.has_children_ = true;
  const std::optional<std::string> failure = job_.failure_;
  lock.unlock();
  if (failure) abandon(*failure);
}

void Sequencer::add_service(int id, std::shared_ptr<Service> service) {
  const Lock lock(mutex_);
  services_[id] = std::move(service);
}

void Sequencer::retire_service(int id) {
  if (!home_.forked()) tell_rank_0({kRetire, Request{.service = id}});
}

Sequencer::WorkHandle Sequencer::submit(const Message& message, std::any attachment) {
  auto handle = std::make_shared<Work>(Work{std::move(attachment)});
  if (home_.forked()) return handle;
  const Lock lock(mutex_);
  if (failure_) return handle;
  (message.type == kEnqueue ? enqueued_ : unordered_).push_back(handle);
  send(0, message);
  return handle;
}

bool Sequencer::done(const WorkHandle& handle) {
  const Lock lock(mutex_);
  return handle->done;
}

void Sequencer::complete(const WorkHandle& handle) {
  const Lock lock(mutex_);
  handle->done = true;
  progress_.notify_all();
}

void Sequencer::tell_rank_0(const Message& message) {
  const Lock lock(mutex_);
  if (message.type == kInquire) suspects_.reset();
  if (!failure_) send(0, message);
}

std::vector<Sequencer*> Sequencer::children() {
  const Lock lock(mutex_);
  return children_;
}

void Sequencer::await(const WorkHandle& handle, Clock::time_point deadline, IdleReporter& reporter,
                      Lock& lock) {
  const auto over = [&] { return handle->done || failure_.has_value(); };
  int64_t seen = responses_done_;
  while (!progress_.wait_until(lock, std::min(deadline, Clock::now() + kInterruptPeriod), over) &&
         Clock::now() < deadline && !reporter.gives_up()) {
    const bool idle = std::exchange(seen, responses_done_) == responses_done_ && !serving_;
    lock.unlock();
    reporter.report(idle);
    try {
      check_interrupt();
    } catch (...) {
      abandon(concat("rank ", job_.rank_, " was interrupted"));
      throw;
    }
    lock.lock();
  }
}

bool Sequencer::wait(const WorkHandle& handle, Seconds timeout, std::string_view what,
                     bool may_give_up) {
  if (home_.forked()) {
    fail("a forked process, such as a DataLoader's worker, cannot wait for ", what,
         "; give it a copy of the model made with aliquot.full_state_dict");
  }
  const auto start = Clock::now();
  IdleReporter reporter(job_, may_give_up);
  Lock lock(mutex_);
  const auto pending = [&] { return !handle->done && !failure_; };
  // Ask who is at fault a little early, so that the error comes within the timeout.
  const Seconds inquiry = std::min(timeout / 4, kLongestInquiry);
  await(handle, after(start, timeout - inquiry), reporter, lock);
  if (pending() && !reporter.gives_up()) {
    lock.unlock();
    job_.tell_rank_0({kInquire});
    lock.lock();
    await(handle, after(start, timeout - inquiry / 10), reporter, lock);
  }
  if (pending() && reporter.gives_up()) return false;
  if (pending()) {
    lock.unlock();
    Lock of_job(job_.mutex_);
    const std::string suspects = job_.suspects_.value_or("rank 0 has stopped responding");
    of_job.unlock();
    lock.lock();
    record_failure(concat(suspects, " after timeout=", timeout.count(), " seconds"));
  }
  // A response that came before the failure may still be carried out.
  progress_.wait_for(lock, kGrace, [&] { return handle->done || !working_; });
  if (handle->done) return true;
  fail(failure_.value_or(""), " (rank ", job_.rank_, " was waiting for ", what, ")");
}

void Sequencer::launch_in_order(const std::string& key, int count, Seconds timeout,
                                std::string_view what, const std::function<void()>& launch) {
  if (home_.forked() || job_.failed()) return launch();
  const auto handle = std::make_shared<Work>();
  Lock lock(job_.mutex_);
  job_.launch_slots_.emplace(key, handle);
  lock.unlock();
  job_.tell_rank_0({kLaunchSlot, Request{.label = key}, {}, count});
  job_.wait(handle, timeout, what);
  try {
    launch();
  } catch (...) {
    job_.resume();
    throw;
  }
  job_.resume();
}

void Sequencer::abandon(const std::string& cause) {
  if (home_.forked()) return;
  const Lock lock(mutex_);
  record_failure(cause);
}

bool Sequencer::failed() {
  const Lock lock(mutex_);
  return failure_.has_value();
}

void Sequencer::drain(Seconds timeout, std::string_view what) {
  Lock lock(mutex_);
  if (enqueued_.empty()) return;
  const WorkHandle last = enqueued_.back();
  lock.unlock();
  wait(last, timeout, what);
}

void Sequencer::on_interrupt(int id, std::function<void()> handler) {
  if (home_.forked()) return;
  const Lock lock(mutex_);
  if (handler) {
    interrupt_handlers_[id] = std::move(handler);
  } else {
    interrupt_handlers_.erase(id);
  }
}

void Sequencer::handle_interrupt(int id) {
  Lock lock(mutex_);
  const auto found = interrupt_handlers_.find(id);
  const std::function<void()> handler =
      found == interrupt_handlers_.end() ? nullptr : found->second;
  lock.unlock();
  if (handler) return handler();
  const std::string cause =
      concat("another rank is reading gradients, for which rank ", job_.rank_,
             " is needed, but that has freed the model or gone on; read them on all ranks");
  abandon(cause);
  fail(cause);
}

void Sequencer::leave(Seconds timeout) {
  if (home_.forked()) return;
  std::vector<Sequencer*> all = children();
  all.push_back(this);
  const auto handles =
      transformed(all, [](Sequencer* each) { return each->enqueue({RequestKind::kLeave}); });
  for (size_t i = 0; i < all.size(); ++i) {
    Sequencer& each = *all[i];
    IdleReporter reporter(*this, false);
    Lock lock(each.mutex_);
    for (int64_t seen = -1; seen != each.responses_done_ && !handles[i]->done && !each.failure_;) {
      seen = each.responses_done_;
      each.await(handles[i], after(Clock::now(), timeout), reporter, lock);
    }
    if (!handles[i]->done) break;
  }
  // A failure that has come first reaches the others as their workers end.
  std::stable_partition(all.begin(), all.end(), [](Sequencer* each) { return each->failed(); });
  for (Sequencer* each : all) each->stop();
}

void Sequencer::stop() {
  if (!worker_.joinable()) return;
  abandon(concat("rank ", job_.rank_, " exited"));
  worker_.join();
  control_->stop();
}

void Sequencer::record_failure(const std::string& cause) {
  if (failure_) return;
  failure_ = cause;
  const Message message{kFailure, Request{.label = cause}};
  if (rank_ != 0) send(0, message);
  for (int peer = 1; rank_ == 0 && peer < size_; ++peer) send(peer, message);
  alarm_.raise();
  work_ready_.notify_all();
  progress_.notify_all();
}

void Sequencer::send(int to, const Message& message) {
  if (to == rank_) return process(rank_, message);
  control_->send(to, encode(message));
}

void Sequencer::on_message(int from, const std::string& message) {
  const Lock lock(mutex_);
  try {
    process(from, decode<Message>(message));
  } catch (const Error& error) {
    record_failure(concat("rank ", job_ranks_[from], ": ", error.what()));
  }
}

void Sequencer::on_closed(int from) {
  const Lock lock(mutex_);
  record_failure(concat("rank ", job_ranks_[from], " died, or the link to it broke"));
}

void Sequencer::process(int from, Message message) {
  message.request.rank = from;
  switch (message.type) {
    case kEnqueue:
      if (message.request.kind == RequestKind::kYieldingSyncPoint) work_ready_.notify_one();
      coordinator_.enqueue(std::move(message.request));
      if (coordinator_.absent().empty() || coordinator_.deadline()) work_ready_.notify_one();
      return;
    case kEnqueueUnordered:
      coordinator_.enqueue_unordered(std::move(message.request));
      return work_ready_.notify_one();
    case kRetire:
      coordinator_.retire(message.request.service);
      return work_ready_.notify_one();
    case kResponse:
      responses_.push_back(std::move(message.response));
      return work_ready_.notify_one();
    case kChildResponse:
      message.type = kResponse;
      for (const int rank : message.response.child) send(rank, message);
      return;
    case kLaunchSlot:
      return match_launch_slot(std::move(message.request), message.count);
    case kInquire:
      for (const int peer : stall_inspector_.inquire(from)) send(peer, {kPing});
      return report_suspects();
    case kPing:
      return send(0, {kPong});
    case kPong:
      stall_inspector_.pong(from);
      return report_suspects();
    case kIdle:
      stall_inspector_.count_idle(from, 1);
      if (!stall_inspector_.all_idle()) return;
      for (int peer = 0; peer < size_; ++peer) send(peer, {kStandstill});
      return;
    case kBusy:
      return stall_inspector_.count_idle(from, -1);
    case kStandstill:
      ++standstills_;
      return;
    case kSuspects:
      suspects_ = message.request.label;
      return;
    case kFailure:
      return record_failure(message.request.label);
  }
}

void Sequencer::match_launch_slot(Request request, int count) {
  const auto waiting = awaiting_launch_.try_emplace(request.label).first;
  waiting->second.push_back(std::move(request));
  if (std::ssize(waiting->second) < count) return;
  for (const Request& each : waiting->second)
    send(each.rank, {kResponse, {}, Response{Response::Type::kLaunchSlot, {each}}});
  awaiting_launch_.erase(waiting);
}

void Sequencer::report_suspects() {
  const std::string text = stall_inspector_.diagnose(coordinator_, has_children_);
  for (const int rank : stall_inspector_.ranks_to_answer()) {
    send(rank, {kSuspects, Request{.label = text}});
  }
}

}  // namespace aliquot
