#include "optim/server.h"

#include <ATen/ops/tensor.h>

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
      shards_->submit({RequestKind::kWork, communicator_.model, call, encode(push)}, true,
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
    if (oldest->payloads.size() == 1) continue;
    const std::string cause = concat(
        "the ranks differ in ", call, ": rank 0 and rank ", oldest->payloads[1].ranks.front(),
        " had other learning rates or optimizer settings at the same step; all must have the same");
    sequencer.abandon(cause);
    fail(cause);
  }
}

ParameterServer::Report ParameterServer::take_report() {
  const std::lock_guard lock(mutex_);
  return std::exchange(report_, {});
}

void ParameterServer::serve(std::span<const Request> merged, const std::any& attachment) {
  std::vector<Request> by_rank;
  for (const Request& request : merged) {
    for (const int rank : request.ranks.list())
      by_rank.emplace_back(request).ranks = RankSet::of(rank);
  }
  std::ranges::sort(by_rank, {}, [](const Request& request) { return request.ranks.front(); });
  shards_->work(merged, std::any_cast<StreamPoint>(&attachment), [&] {
    std::span<const Request> requests = by_rank;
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
    if (pushes[i].abandoned) out_of_memory_ = requests[i].ranks.front();
  }
  std::vector<Request> round(requests.size());
  for (size_t bucket = 0; bucket < shards_->layout().buckets().size(); ++bucket) {
    for (size_t i = 0; i < round.size(); ++i) {
      round[i] = {.payload = encode(pushes[i].gradients[bucket]), .ranks = requests[i].ranks};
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
  const AllReduce among_workers = std::bind_front(&ParameterServer::all_reduce, this);
  Reducer& reducer = shards_->reducer();
  reducer.finish_reduction(communicator_.job_ranks());
  reducer.scale(communicator_.size() / count_);
  Report::Update done{gradient_norm(*shards_, among_workers)};
  std::vector<int> changed;
  if (done.norm.first_not_finite < 0) {
    reducer.clip(done.clip_factor = clip_factor(done.norm, max_norm_));
    changed = take_gradients(reducer, groups);
    const auto nothing = [](int /*unit*/) {};
    optimizer_->step(groups, among_workers, {}, {nothing, nothing});
    shards_->gatherer().invalidate();
  }
  const std::lock_guard lock(mutex_);
  report_.updates.push_back(done);
  report_.changed.insert(report_.changed.end(), changed.begin(), changed.end());
}

std::vector<double> ParameterServer::all_reduce(const std::vector<double>& terms) {
  const int size = communicator_.size();
  if (size == 1) return terms;
  const at::Tensor own = at::tensor(terms, at::kDouble).to(shards_->store().device());
  const at::Tensor all = own.new_empty({size * own.numel()});
  shards_->transport().all_gather(all, own);
  return sum_in_tree_order(transformed(all.cpu().chunk(size), [](const at::Tensor& row) {
    return std::vector(row.const_data_ptr<double>(), row.const_data_ptr<double>() + row.numel());
  }));
}

}  // namespace aliquot
