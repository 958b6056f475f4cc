#include "comm/sequencer.h"

#include <algorithm>
#include <utility>

#include "base/transformed.h"

namespace aliquot {
namespace {

constexpr auto kInterruptPeriod = std::chrono::milliseconds(100);
constexpr Seconds kLongestInquiry{2};

std::atomic<void (*)()> interrupt_check = nullptr;
thread_local bool is_engine_thread = false;

Clock::time_point after(Clock::time_point start, Seconds span) {
  constexpr Seconds kForever{1e9};
  return start + std::chrono::duration_cast<Clock::duration>(std::min(span, kForever));
}

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check = check;
}

void mark_engine_thread() {
  is_engine_thread = true;
}

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

/// Lasts for one wait. Where ranks wait in different groups, no one queue shows who is holding up
/// the job, so each tells the root group when it is idle. It is used without any lock.
class Sequencer::IdleReporter {
 public:
  IdleReporter(Sequencer& job, Waiter waiter) : job_(job), waiter_(waiter) {}
  IdleReporter(const IdleReporter&) = delete;
  IdleReporter& operator=(const IdleReporter&) = delete;
  ~IdleReporter() { report(false); }

  void report(bool idle) {
    if (idle == idle_ || !job_.has_children_) return;
    idle_ = idle;
    standstills_ = job_.standstills_;
    job_.negotiate([&](Negotiator& job) { job.count_idle(idle ? 1 : -1); });
  }
  bool gives_up() const {
    return waiter_ == Waiter::kUnlessStuck && idle_ && job_.standstills_ != standstills_;
  }

 private:
  Sequencer& job_;
  Waiter waiter_;
  bool idle_ = false;
  int64_t standstills_ = 0;
};

Sequencer::Sequencer(int rank, std::vector<int> job_ranks, std::unique_ptr<Channel> control,
                     Sequencer* job)
    : job_(job != nullptr ? *job : *this),
      job_ranks_(std::move(job_ranks)),
      rank_(rank),
      size_(static_cast<int>(job_ranks_.size())),
      control_(std::move(control)),
      negotiator_(rank, job_ranks_,
                  [this](int to, const std::string& message) { control_->send(to, message, {}); }) {
  control_->start(*this);
  worker_ = std::thread([this] { work(); });
  if (job == nullptr) return;
  Lock lock(job_.mutex_);
  job_.children_.push_back(this);
  job_.has_children_ = true;
  job_.negotiator_.expect_idle_reports();
  const std::optional<std::string> failure = job_.cause_of_failure();
  lock.unlock();
  if (failure) abandon(*failure);
}

void Sequencer::add_service(int id, std::shared_ptr<Service> service) {
  const Lock lock(mutex_);
  services_[id] = std::move(service);
}

void Sequencer::retire_service(int id) {
  if (!home_.forked()) negotiate([&](Negotiator& negotiator) { negotiator.retire(id); });
}

Sequencer::WorkHandle Sequencer::submit(Request request, bool unordered, std::any attachment) {
  auto handle = std::make_shared<Work>(Work{std::move(attachment), false, unordered});
  if (home_.forked()) return handle;
  const Lock lock(mutex_);
  if (cause_of_failure()) return handle;
  (unordered ? unordered_ : enqueued_).push_back(handle);
  negotiator_.submit(std::move(request), unordered);
  wake();
  return handle;
}

bool Sequencer::done(const WorkHandle& handle) {
  if (home_.forked()) return handle->done;
  const Lock lock(mutex_);
  return handle->done;
}

void Sequencer::complete(Work& work) {
  const Lock lock(mutex_);
  work.done = true;
  progress_.notify_all();
}

void Sequencer::count_transfers(int change) {
  const Lock lock(mutex_);
  transfers_ += change;
  ++responses_done_;
}

void Sequencer::negotiate(const std::function<void(Negotiator&)>& change) {
  const Lock lock(mutex_);
  change(negotiator_);
  wake();
}

void Sequencer::wake() {
  standstills_ = negotiator_.standstills();
  if (negotiator_.may_respond()) work_ready_.notify_one();
  if (!cause_of_failure()) return;
  alarm_.raise();
  work_ready_.notify_all();
  progress_.notify_all();
}

std::vector<Sequencer*> Sequencer::children() {
  const Lock lock(mutex_);
  return children_;
}

void Sequencer::await(const WorkHandle& handle, Clock::time_point deadline, IdleReporter& reporter,
                      Lock& lock) {
  const auto over = [&] { return handle->done || cause_of_failure().has_value(); };
  int64_t seen = responses_done_;
  Clock::time_point urged = Clock::now();
  while (!progress_.wait_until(lock, std::min(deadline, Clock::now() + kInterruptPeriod), over) &&
         Clock::now() < deadline && !reporter.gives_up()) {
    if (handle->unordered && Clock::now() > urged + Coordinator::kPatience) {
      urged = Clock::now();
      negotiator_.urge();
      wake();
    }
    if (is_engine_thread) continue;
    const bool idle = std::exchange(seen, responses_done_) == responses_done_ && transfers_ == 0;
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

bool Sequencer::wait_as(Waiter waiter, const WorkHandle& handle, Seconds timeout,
                        std::string_view what) {
  if (home_.forked()) {
    fail("a forked process, such as a DataLoader's worker, cannot wait for ", what,
         "; give it a copy of the model made with aliquot.full_state_dict");
  }
  const auto start = Clock::now();
  IdleReporter reporter(job_, waiter);
  Lock lock(mutex_);
  const auto pending = [&] { return !handle->done && !cause_of_failure(); };
  // Ask who is at fault a little early, so that the error comes within the timeout.
  const Seconds inquiry = std::min(timeout / 4, kLongestInquiry);
  await(handle, after(start, timeout - inquiry), reporter, lock);
  if (pending() && !reporter.gives_up()) {
    lock.unlock();
    job_.negotiate(&Negotiator::inquire);
    lock.lock();
    await(handle, after(start, timeout - inquiry / 10), reporter, lock);
  }
  if (pending() && reporter.gives_up()) return false;
  if (pending()) {
    lock.unlock();
    Lock of_job(job_.mutex_);
    const std::string suspects = job_.negotiator_.suspects();
    of_job.unlock();
    lock.lock();
    record_failure(concat(suspects, " after timeout=", timeout.count(), " seconds"));
  }
  // A response that came before the failure may still be carried out.
  progress_.wait_for(lock, kGrace, [&] { return handle->done || !working_; });
  if (handle->done) return true;
  fail(cause_of_failure().value_or(""), " (rank ", job_.rank_, " was waiting for ", what, ")");
}

void Sequencer::launch_in_order(const std::string& key, int count, Seconds timeout,
                                std::string_view what, const std::function<void()>& launch) {
  if (home_.forked() || job_.failed()) return launch();
  const auto handle = std::make_shared<Work>();
  Lock lock(job_.mutex_);
  job_.launch_slots_.emplace(key, handle);
  lock.unlock();
  job_.negotiate([&](Negotiator& job) { job.ask_for_launch_slot(key, count); });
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

std::optional<std::string> Sequencer::failure() {
  const Lock lock(mutex_);
  return cause_of_failure();
}

Sequencer::WorkHandle Sequencer::last_enqueued() {
  const Lock lock(mutex_);
  return enqueued_.empty() ? nullptr : enqueued_.back();
}

void Sequencer::drain(Seconds timeout, std::string_view what) {
  if (const WorkHandle last = last_enqueued()) wait(last, timeout, what);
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
    IdleReporter reporter(*this, Waiter::kPatient);
    Lock lock(each.mutex_);
    for (int64_t seen = -1;
         seen != each.responses_done_ && !handles[i]->done && !each.cause_of_failure();) {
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
  negotiator_.fail(cause);
  wake();
}

Channel::Body Sequencer::on_message(int from, const std::string& message) {
  const Lock lock(mutex_);
  try {
    negotiator_.receive(from, message);
  } catch (const Error& error) {
    negotiator_.fail(concat("rank ", job_ranks_[from], ": ", error.what()));
  }
  wake();
  return {};
}

void Sequencer::on_closed(int from) {
  const Lock lock(mutex_);
  record_failure(concat("rank ", job_ranks_[from], " died, or the link to it broke"));
}

}  // namespace aliquot
