#include "comm/watchdog.h"

#include "internals/streams.h"

namespace aliquot {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{50};
/// How long the device may take to finish after a failure, before it is taken to be stuck.
constexpr std::chrono::seconds kTimeToFinish{2};

}  // namespace

std::shared_ptr<void> Watchdog::note_launch(c10::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
  if (armed_ && !thread_.joinable()) thread_ = std::thread([this] { run(); });
  ++launching_;
  return {nullptr, [this](void*) { --launching_; }};
}

void Watchdog::watch(Sequencer& group, Sequencer::WorkHandle handle, Seconds timeout,
                     std::string what) {
  const std::lock_guard lock(mutex_);
  forget_done();
  watched_.push_back({&group, std::move(handle), timeout, std::move(what)});
}

void Watchdog::forget_done() {
  while (!watched_.empty() && watched_.front().group->done(watched_.front().handle))
    watched_.pop_front();
}

void Watchdog::explain(const std::string& error) {
  const std::optional<std::string> cause = job_.failure();
  const std::lock_guard lock(mutex_);
  if (cause && !streams_.empty() && error.find(*cause) == std::string::npos &&
      !std::exchange(explained_, true)) {
    notice(concat("rank ", job_.rank(), " cannot finish its collectives: ", *cause));
  }
}

void Watchdog::disarm() {
  const std::lock_guard lock(mutex_);
  armed_ = false;
  disarming_.notify_all();
}

void Watchdog::join() {
  if (thread_.joinable()) thread_.join();
}

bool Watchdog::is_idle() try {
  make_current(streams_.front().device());
  return launching_ == 0 && std::ranges::all_of(streams_, &c10::Stream::query);
} catch (const c10::Error&) {
  return false;
}

void Watchdog::run() {
  mark_engine_thread();
  std::unique_lock lock(mutex_);
  const auto disarmed = [&] { return !armed_; };
  while (!job_.failed()) {
    if (disarming_.wait_for(lock, kWatchPeriod, disarmed)) return;
    forget_done();
    if (watched_.empty()) continue;
    const Watched oldest = watched_.front();
    lock.unlock();
    try {
      oldest.group->wait(oldest.handle, oldest.timeout, oldest.what);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has the cause
    }
    lock.lock();
  }
  // Nothing more is launched once the job has failed.
  if (!armed_ || is_idle()) return;
  // At once, since NCCL's own watchdog may end the process.
  lock.unlock();
  explain("");
  lock.lock();
  if (disarming_.wait_for(lock, kTimeToFinish, disarmed) || is_idle()) return;
  lock.unlock();
  abort_();
}

}  // namespace aliquot
