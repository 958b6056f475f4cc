// The Sequencer's worker thread, which carries out the responses one at a time.
#include <algorithm>
#include <utility>

#include "comm/sequencer.h"

namespace aliquot {

void Sequencer::work() {
  mark_engine_thread();
  Lock lock(mutex_);
  try {
    while (true) {
      std::optional<Response> response;
      while (!(response = negotiator_.next(Clock::now())) && !cause_of_failure()) {
        if (const auto deadline = negotiator_.deadline()) {
          work_ready_.wait_until(lock, *deadline);
        } else {
          work_ready_.wait(lock);
        }
      }
      if (!response) break;
      ++transfers_;
      carry_out(*response, lock);
      --transfers_;
    }
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    // A rank that broke off may only have been leaving a job that had already failed.
    const bool link = dynamic_cast<const LinkError*>(&error) != nullptr;
    if (link) work_ready_.wait_for(lock, kGrace, [&] { return cause_of_failure().has_value(); });
    record_failure(link ? error.what() : concat("rank ", job_.rank_, " failed: ", error.what()));
  }
  const std::string cause = cause_of_failure().value_or("");
  lock.unlock();
  end_work(cause);
}

void Sequencer::end_work(const std::string& cause) {
  job_.abandon(cause);
  for (Sequencer* child : job_.children()) child->abandon(cause);
  const Lock lock(mutex_);
  working_ = false;
  progress_.notify_all();
}

void Sequencer::grant_launch_slot(const std::string& key, Lock& lock) {
  launch_slots_.extract(launch_slots_.lower_bound(key)).mapped()->done = true;
  ++responses_done_;
  paused_ = true;
  progress_.notify_all();
  work_ready_.wait(lock, [&] { return !paused_ || cause_of_failure(); });
}

void Sequencer::resume() {
  const Lock lock(mutex_);
  if (std::exchange(paused_, false)) work_ready_.notify_one();
}

void Sequencer::carry_out(const Response& response, Lock& lock) {
  const Request& first = response.requests.front();
  if (response.type == Response::Type::kConflict) return record_failure(first.label);
  if (response.type == Response::Type::kLaunchSlot) return grant_launch_slot(first.label, lock);
  if (response.type == Response::Type::kDrop) {
    auto dropped = services_.extract(first.service);
    lock.unlock();
    dropped = {};
    return lock.lock();
  }

  std::deque<WorkHandle>& queue =
      response.type == Response::Type::kUnordered ? unordered_ : enqueued_;
  const auto mine = [&](const Request& request) { return request.ranks.contains(rank_); };
  const auto as_first = [&](const Request& request) { return same_call(request, first); };
  const bool interrupts = response.type == Response::Type::kInterrupt;
  const bool included = interrupts || std::ranges::any_of(response.requests, mine);
  // The handle stays in its queue meanwhile, so a failure leaves the attachment alive for good.
  Work* own_work = included ? queue.front().get() : nullptr;

  if (interrupts) {
    own_work->interrupted_for = first.service;
  } else if (response.type != Response::Type::kFences) {
    std::map<int, std::vector<Request>> by_service;
    for (const Request& request : response.requests) by_service[request.service].push_back(request);
    for (const auto& [id, requests] : by_service) {
      const auto found = services_.find(id);
      if (found == services_.end()) continue;
      Service& service = *found->second;
      const std::any none;
      lock.unlock();
      service.serve(requests, std::ranges::any_of(requests, mine) ? own_work->attachment : none);
      lock.lock();
    }
  } else if (count_ranks(response.requests) == size_ &&
             std::ranges::all_of(response.requests, as_first)) {
    for (const Request& request : response.requests)
      own_work->payloads.push_back({request.ranks, request.payload});
    own_work->sums = first.sums;
  }

  ++responses_done_;
  if (!included) return;
  own_work->done = true;
  queue.pop_front();
  progress_.notify_all();
}

}  // namespace aliquot
