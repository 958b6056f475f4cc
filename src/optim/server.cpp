#include "optim/server.h"

#include <ATen/ops/from_blob.h>

#include "io/checksum.h"

namespace aliquot {

ParameterServer::ParameterServer(std::shared_ptr<Shards> shards,
                                 std::shared_ptr<FusedOptimizer> optimizer, int staleness,
                                 std::optional<double> max_norm)
    : shards_(std::move(shards)),
      optimizer_(std::move(optimizer)),
      // The model's own service number is taken by its shards.
      communicator_{shards_->communicator().group, -shards_->communicator().model,
                    shards_->communicator().timeout},
      staleness_(staleness),
      max_norm_(max_norm) {}

// A push skips the queues, and a sync point keeps the count: it completes once all ranks have
// enqueued it, and never before the pushes that they made first.
void ParameterServer::step(const Push& push, const std::string& call) {
  Sequencer& sequencer = communicator_.sequencer();
  const Sequencer::WorkHandle pushed =
      sequencer.enqueue_unordered({RequestKind::kWork, communicator_.model, call, encode(push)},
                                  StreamPoint(shards_->store().device()));
  steps_.push_back(sequencer.enqueue({RequestKind::kSyncPoint, shards_->communicator().model, call,
                                      encode(checksum(encode(push.groups)))}));
  {
    const Stopwatch watch(shards_->times().reduce);
    communicator_.wait(pushed, "the other ranks to take its gradients");
  }
  const Stopwatch watch(shards_->times().wait);
  while (!steps_.empty() && (std::ssize(steps_) > staleness_ || sequencer.done(steps_.front()))) {
    const Sequencer::WorkHandle oldest = std::move(steps_.front());
    steps_.pop_front();
    communicator_.wait(
        oldest, concat("the other ranks to come within staleness=", staleness_, " in ", call));
    const std::vector<std::string>& hashes = oldest->payloads;
    const auto other = std::ranges::find_if(hashes, [&](auto& hash) { return hash != hashes[0]; });
    if (other == hashes.end()) continue;
    const std::string cause = concat(
        "the ranks differ in ", call, ": rank 0 and rank ", other - hashes.begin(),
        " had other learning rates or optimizer settings at the same step; all must have the same");
    sequencer.abandon(cause);
    fail(cause);
  }
}

ParameterServer::Report ParameterServer::take_report() {
  const std::lock_guard lock(mutex_);
  return std::exchange(report_, {});
}

void ParameterServer::serve(std::span<const Request> requests, const std::any& attachment) {
  shards_->work(std::any_cast<StreamPoint>(&attachment), [&] {
    while (!requests.empty()) {
      const size_t taken = std::min<size_t>(requests.size(), communicator_.size() - arrivals_);
      add(requests.first(taken));
      requests = requests.subspan(taken);
    }
  });
}

void ParameterServer::add(std::span<const Request> requests) {
  const auto pushes = transformed(requests, [](auto& each) { return decode<Push>(each.payload); });
  for (size_t i = 0; i < pushes.size(); ++i) {
    count_ += pushes[i].count;
    if (pushes[i].abandoned) out_of_memory_ = requests[i].rank;
  }
  std::vector<Request> round(requests.size());
  for (size_t bucket = 0; bucket < shards_->layout().buckets().size(); ++bucket) {
    for (size_t i = 0; i < round.size(); ++i) {
      round[i] = {.payload = encode(pushes[i].gradients[bucket]), .rank = requests[i].rank};
    }
    shards_->reduce(round);
  }
  arrivals_ += static_cast<int>(requests.size());
  if (arrivals_ < communicator_.size()) return;
  if (out_of_memory_) {
    const std::lock_guard lock(mutex_);
    report_.updates.push_back({.norm = {}, .out_of_memory = std::exchange(out_of_memory_, {})});
  } else if (count_ > 0) {
    update(pushes.back().groups);
  }
  for (int parameter = 0; parameter < std::ssize(shards_->layout().parameters()); ++parameter) {
    shards_->reducer().drop(parameter);
  }
  arrivals_ = 0;
  count_ = 0;
}

void ParameterServer::update(const std::vector<ParameterGroup>& groups) {
  const std::string call = "an update";
  Reducer& reducer = shards_->reducer();
  reducer.finish_reduction(communicator_.job_ranks());
  reducer.scale(communicator_.size() / count_);
  Report::Update done{gradient_norm(*shards_, workers(), call)};
  std::vector<int> changed;
  if (done.norm.first_not_finite < 0) {
    reducer.clip(done.clip_factor = clip_factor(done.norm, max_norm_));
    changed = take_gradients(reducer, groups);
    optimizer_->step(groups, workers(), call);
    shards_->gatherer().invalidate();
  }
  const std::lock_guard lock(mutex_);
  report_.updates.push_back(done);
  report_.changed.insert(report_.changed.end(), changed.begin(), changed.end());
}

Subgroup ParameterServer::workers() {
  const auto gather = [this](const std::string& /*call*/, const std::string& text) {
    std::vector<std::string> texts(communicator_.size(), text);
    const at::Device device = shards_->store().device();
    const auto here = transformed(texts, [](std::string& each) {
      return at::from_blob(each.data(), {std::ssize(each)}, at::kByte);
    });
    const auto there = transformed(here, [&](const at::Tensor& each) { return each.to(device); });
    shards_->gatherer().fill(there);
    for (size_t rank = 0; rank < here.size(); ++rank) here[rank].copy_(there[rank]);
    return texts;
  };
  return {communicator_.job_ranks(), communicator_.job_rank(), gather};
}

}  // namespace aliquot
