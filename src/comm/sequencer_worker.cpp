// The Sequencer's worker thread, which carries out rank 0's responses one at a time.
#include <algorithm>
#include <utility>

#include "comm/sequencer.h"

namespace aliquot {

// Rank 0 decides only when its worker is free, so that requests made meanwhile share a response.
std::optional<Response> Sequencer::next_response() {
  std::optional<Response> response;
  if (!responses_.empty()) {
    response = std::move(responses_.front());
    responses_.pop_front();
  } else if (rank_ == 0 && !failure_ && (response = coordinator_.next()) && !uses_jobs_worker_) {
    for (int peer = 1; peer < size_; ++peer) send(peer, {kResponse, {}, *response});
  }
  return response;
}

void Sequencer::work() {
  Lock lock(mutex_);
  try {
    while (true) {
      std::optional<Response> response;
      while (!(response = next_response()) && !failure_) {
        if (const auto deadline = coordinator_.deadline()) {
          work_ready_.wait_until(lock, *deadline);
        } else {
          work_ready_.wait(lock);
        }
      }
      if (!response) break;
      if (uses_jobs_worker_) {
        hand_to_job(std::move(*response), lock);
        continue;
      }
      serving_ = true;
      response->child.empty() ? carry_out(*response, lock) : carry_out_for_child(*response, lock);
      serving_ = false;
    }
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    // A rank that broke off may only have been leaving a job that had already failed.
    const bool link = dynamic_cast<const LinkError*>(&error) != nullptr;
    if (link) work_ready_.wait_for(lock, kGrace, [&] { return failure_.has_value(); });
    record_failure(link ? error.what() : concat("rank ", job_.rank_, " failed: ", error.what()));
  }
  const std::string cause = failure_.value_or("");
  lock.unlock();
  end_work(cause);
}

void Sequencer::end_work(const std::string& cause) {
  job_.abandon(cause);
  std::vector<Sequencer*> children = job_.children();
  for (Sequencer* child : children) child->abandon(cause);
  children.push_back(this);
  for (Sequencer* each : children) {
    if ((each->uses_jobs_worker_ ? &job_ : each) != this) continue;
    const Lock lock(each->mutex_);
    each->working_ = false;
    each->progress_.notify_all();
  }
}

void Sequencer::hand_to_job(Response response, Lock& lock) {
  response.child = job_ranks_;
  paused_ = true;
  lock.unlock();
  job_.tell_rank_0({kChildResponse, {}, std::move(response)});
  lock.lock();
  work_ready_.wait(lock, [&] { return !paused_ || failure_; });
}

void Sequencer::carry_out_for_child(const Response& response, Lock& lock) {
  const auto found = std::ranges::find_if(children_, [&](const Sequencer* child) {
    return child->uses_jobs_worker_ && child->job_ranks_ == response.child;
  });
  if (found == children_.end())
    fail("it was given work for ", name_ranks(response.child), " too early");
  Sequencer& child = **found;
  lock.unlock();
  {
    Lock of_child(child.mutex_);
    child.serving_ = true;
    child.carry_out(response, of_child);
    child.serving_ = false;
  }
  child.resume();
  lock.lock();
}

void Sequencer::grant_launch_slot(const std::string& key, Lock& lock) {
  launch_slots_.extract(launch_slots_.lower_bound(key)).mapped()->done = true;
  ++responses_done_;
  paused_ = true;
  progress_.notify_all();
  work_ready_.wait(lock, [&] { return !paused_ || failure_; });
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
  const auto mine = [&](const Request& request) { return request.rank == rank_; };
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
  } else if (std::ranges::count_if(response.requests, as_first) == size_) {
    for (const Request& request : response.requests) own_work->payloads.push_back(request.payload);
  }

  ++responses_done_;
  if (!included) return;
  own_work->done = true;
  queue.pop_front();
  progress_.notify_all();
}

}  // namespace aliquot
