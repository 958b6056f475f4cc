#include "shard/gradient_queue.h"

#include <ATen/ops/constant_pad_nd.h>
#include "report/recorder.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

template <class Batches>
int64_t total_bytes(const Batches& batches) {
  int64_t bytes = 0;
  for (const auto& batch : batches) bytes += batch.bytes;
  return bytes;
}

}  // namespace

GradientQueue::GradientQueue(Shards& shards)
    : shards_(shards),
      layout_(shards.layout()),
      local_(layout_.parameters().size()),
      most_passes_(local_.size()),
      sent_early_(layout_.units().size()),
      expected_(layout_.units().size()),
      budget_(gradient_budget(layout_)) {
  for (const Layout::Parameter& entry : layout_.parameters()) {
    expected_[entry.unit] += entry.range.empty() ? 0 : 1;
  }
}

void GradientQueue::add(int parameter, at::Tensor gradient, double factor, int sparse_dims,
                        bool last) {
  if (gradient.numel() == 0) return;
  // The holes that gradients leave in the heap would add up to what offloading is to save.
  if (gradient.is_cpu() && shards_.store().is_offloaded(StateKind::kGradients)) {
    trim_heap_after(static_cast<int64_t>(gradient.nbytes()));
  }
  if (is_unsharded(parameter)) {
    return add_locally(
        parameter, [&](Range range) { return part(gradient, range); }, factor, sparse_dims);
  }
  const int unit = layout_.parameters()[parameter].unit;
  auto batch = std::ranges::find(open_, unit, &Batch::unit);
  if (batch != open_.end() && (batch->gradients.contains(parameter) || batch->factor != factor)) {
    send(batch);
    batch = open_.end();
  }
  if (batch == open_.end()) batch = open_.insert(open_.end(), Batch{unit, factor});
  const auto bytes = static_cast<int64_t>(gradient.nbytes());
  batch->bytes += bytes;
  batch->last = batch->last && last;
  batch->gradients[parameter] = {std::move(gradient), sparse_dims,
                                 shards_.store().ledger()->record(Kind::kBuffers, bytes, true),
                                 Recorder::hold(&shards_, "to be summed", parameter)};
  const bool complete = batch->gradients.size() == expected_[unit];
  const int64_t waiting = total_bytes(open_);
  if (!complete && waiting <= layout_.unit_bytes() && waiting + total_bytes(sent_) <= budget_)
    return;

  const Stopwatch watch(shards_.times().reduce);
  if (complete) send(batch);
  // A unit with an unused parameter is never complete.
  while (total_bytes(open_) > layout_.unit_bytes())
    send(std::ranges::max_element(open_, {}, &Batch::bytes));
  release_sent(budget_ - total_bytes(open_));
}

void GradientQueue::add_in_pieces(int parameter, const Pieces& pieces, double factor, bool last) {
  if (is_unsharded(parameter)) return add_locally(parameter, pieces, factor, 0);
  add_slice(parameter, {0, layout_.parameters()[parameter].numel()}, pieces, factor, last);
}

bool GradientQueue::is_unsharded(int parameter) const {
  return shards_.store().policy().gradients_of(layout_.unit_of(parameter)) == Placement::kWhole;
}

void GradientQueue::add_slice(int parameter, Range elements, const Pieces& pieces, double factor,
                              bool last) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  for (const int span : entry.spans) {
    const Range all = layout_.spans()[span].range.shifted(-entry.range.begin);
    const Range given = intersect(all, elements);
    if (given.empty()) continue;
    at::Tensor values = pieces(given);
    if (given != all)
      values = at::constant_pad_nd(values, {given.begin - all.begin, all.end - given.end});
    const auto bytes = static_cast<int64_t>(values.nbytes());
    const auto batch = open_.insert(open_.end(), Batch{entry.unit, factor, last, bytes});
    batch->gradients[parameter] = {std::move(values), 0,
                                   shards_.store().ledger()->record(Kind::kBuffers, bytes, true),
                                   Recorder::hold(&shards_, "to be summed", parameter), span};
    const Stopwatch watch(shards_.times().reduce);
    send(batch);
    release_sent(budget_ - total_bytes(open_));
  }
}

bool GradientQueue::add_in_place(int parameter, const Adder& adder) {
  ShardStore& store = shards_.store();
  if (store.is_offloaded(StateKind::kGradients)) return false;
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  if (is_unsharded(parameter)) {
    prepare_local(parameter);
    Local& local = local_[parameter];
    adder(store.read(StateKind::kLocal, entry.unit, entry.range),
          std::exchange(local.state, Reducer::State::kNative) != Reducer::State::kNone);
    local.sparse_dims = 0;
    count_local_pass(parameter);
    return true;
  }
  if (layout_.ranks() > 1) return false;
  // A single rank's reducer is idle once it has taken all that was sent.
  announce_clears();
  const auto earlier = std::ranges::find_if(
      open_, [&](const Batch& batch) { return batch.gradients.contains(parameter); });
  if (earlier != open_.end()) send(earlier);
  release_sent(-1);
  if (cleared_) shards_.wait(std::exchange(cleared_, {}), "gradients to be cleared");
  return sent_.empty() && shards_.reducer().add_in_place(parameter, adder);
}

// A rank reads only while its queue is empty, so a round that has run is past all such reads.
void GradientQueue::wait_for_readers(int parameter) {
  const Policy& policy = shards_.store().policy();
  if (layout_.ranks() == 1 || policy.optimizer_in_backward || policy.separate_sums) return;
  const bool summed = local_[parameter].summed;
  if (!std::exchange(summed ? sums_are_readable_ : cleared_sums_are_readable_, false)) return;
  announce_clears();
  if (summed) cleared_ = shards_.contribute({}, {});
  const Communicator& communicator = shards_.communicator();
  if (const Sequencer::WorkHandle handle = std::exchange(cleared_, {});
      handle && communicator.sequencer().wait_unless_stuck(handle, communicator.timeout,
                                                           "gradients to be cleared")) {
    Shards::follow(handle);
  }
}

void GradientQueue::prepare_local(int parameter) {
  wait_for_readers(parameter);
  const int unit = layout_.parameters()[parameter].unit;
  if (const Sequencer::WorkHandle handle = std::exchange(sent_early_[unit], {})) {
    shards_.wait(handle, concat("the gradient of '", layout_.parameters()[parameter].name,
                                "' to be summed"));
  }
  shards_.store().overlay_gradients(unit);
  if (local_[parameter].summed) shards_.store().separate_gradients(unit);
}

void GradientQueue::add_locally(int parameter, const Pieces& pieces, double factor,
                                int sparse_dims) {
  const Stopwatch watch(shards_.times().reduce);
  ShardStore& store = shards_.store();
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  Local& local = local_[parameter];
  prepare_local(parameter);

  const bool adding = local.state != Reducer::State::kNone;
  const bool wide = adding && is_half(entry.format);
  if (wide) store.ensure(StateKind::kLocalLowBits, entry.unit);
  const auto span_at = [&](size_t index) -> auto& {
    return layout_.spans()[entry.spans[index]];
  };
  const auto start = [&](size_t index, Leases& leases) {
    leases.push_back(store.lease(StateKind::kLocal, wide, span_at(index).bucket,
                                 span_at(index).range, Reducer::access_to_add(local.state)));
  };
  const auto use = [&](size_t index, std::span<Leases> run) {
    for (Leases& leases : run) {
      const Values total = leases.front().values();
      std::vector<Addend> addends;
      if (adding)
        addends.push_back({local.state == Reducer::State::kWidened ? total : Values{total.stored}});
      addends.push_back({{pieces(span_at(index++).range.shifted(-entry.range.begin))}, factor});
      sum(total, addends);
    }
  };
  stream_leases(entry.spans.size(), store.bytes_ahead(), start, use);
  local.state = wide ? Reducer::State::kWidened : Reducer::State::kNative;
  local.sparse_dims = sparse_dims;
  count_local_pass(parameter);
}

void GradientQueue::count_local_pass(int parameter) {
  const Policy& policy = shards_.store().policy();
  if (!policy.separate_sums || policy.served) return;
  const int unit = layout_.parameters()[parameter].unit;
  const auto is_complete = [&](int each) { return local_[each].passes >= most_passes_[each]; };
  if (++local_[parameter].passes == most_passes_[parameter] &&
      std::ranges::all_of(layout_.units()[unit].parameters, is_complete)) {
    announce_clears();
    sent_early_[unit] = send_local_sum(unit);
  }
}

void GradientQueue::clear(int parameter, bool zero) {
  // What came before the clearing must reach the reducer before it.
  while (!open_.empty()) send(open_.begin());
  cleared_sums_are_readable_ = cleared_sums_are_readable_ || local_[parameter].summed;
  const bool was_zeroed = std::exchange(local_[parameter], {.zeroed = zero}).zeroed;
  if (shards_.store().policy().served) return;

  if (was_zeroed) std::erase(clears_.zeroed, parameter);
  clears_.cleared.push_back(parameter);
  if (zero) clears_.zeroed.push_back(parameter);
}

void GradientQueue::announce_clears() {
  if (!clears_.cleared.empty()) cleared_ = shards_.contribute(std::exchange(clears_, {}), {});
}

void GradientQueue::flush() {
  announce_clears();
  while (!open_.empty()) send(open_.begin());
}

void GradientQueue::send(const std::deque<Batch>::iterator& batch) {
  announce_clears();
  enqueue(*batch, false);
  sent_.push_back(std::move(*batch));
  open_.erase(batch);
}

std::pair<Contribution, std::vector<at::Tensor>> GradientQueue::contribution_of(const Batch& batch,
                                                                                int bucket) const {
  Contribution contribution{.factor = batch.factor, .last = batch.last};
  std::vector<at::Tensor> pieces;
  for (const int index : layout_.buckets()[bucket].spans) {
    const Layout::Span& span = layout_.spans()[index];
    const auto found = batch.gradients.find(span.parameter);
    if (found == batch.gradients.end() || (found->second.span >= 0 && found->second.span != index))
      continue;
    contribution.spans.push_back(index);
    contribution.sparse_dims.push_back(found->second.sparse_dims);
    if (!found->second.values.defined()) continue;
    const int64_t start = layout_.parameters()[span.parameter].range.begin;
    pieces.push_back(found->second.span >= 0
                         ? found->second.values
                         : part(found->second.values, span.range.shifted(-start)));
  }
  return {std::move(contribution), std::move(pieces)};
}

void GradientQueue::enqueue(Batch& batch, bool every_bucket) {
  for (const int bucket : layout_.units()[batch.unit].buckets) {
    auto [contribution, pieces] = contribution_of(batch, bucket);
    if (contribution.spans.empty() && !every_bucket) continue;
    batch.handles.push_back(shards_.contribute(contribution, std::move(pieces)));
  }
}

void GradientQueue::release_sent(int64_t bytes_allowed) {
  const Communicator& communicator = shards_.communicator();
  for (; !sent_.empty(); sent_.pop_front()) {
    const Batch& batch = sent_.front();
    // Freeing it on an accelerator holds up this stream until it is summed, so that is put off.
    if (shards_.store().device().is_cpu() && communicator.sequencer().done(batch.handles.back()))
      continue;
    if (total_bytes(sent_) <= bytes_allowed) return;
    const std::string& name = layout_.parameters()[batch.gradients.begin()->first].name;
    if (communicator.sequencer().wait_unless_stuck(
            batch.handles.back(), communicator.timeout,
            concat("the gradient of '", name, "' to be summed"))) {
      Shards::follow(batch.handles.back());
      continue;
    }
    // The ranks that the round lacks are waiting, in another group, for this one to go on. Holding
    // more gradients costs memory, whereas a round without them would make sums depend on timing.
    budget_ = 2 * std::max(budget_, total_bytes(sent_));
    return;
  }
}

GradientQueue::Batch GradientQueue::local_batch(int unit) const {
  Batch batch{unit};
  for (const int parameter : layout_.units()[unit].parameters) {
    if (local_[parameter].state == Reducer::State::kNone) continue;
    batch.gradients[parameter].sparse_dims = local_[parameter].sparse_dims;
  }
  return batch;
}

Sequencer::WorkHandle GradientQueue::send_local_sum(int unit) {
  shards_.store().overlay_gradients(unit);
  Batch batch = local_batch(unit);
  for (const auto& [parameter, gradient] : batch.gradients) {
    local_[parameter].state = Reducer::State::kNone;
  }
  enqueue(batch, true);
  return batch.handles.back();
}

std::vector<Contribution> GradientQueue::local_sums() const {
  std::vector<Contribution> all(layout_.buckets().size());
  for (int bucket = 0; bucket < std::ssize(all); ++bucket) {
    all[bucket] = contribution_of(local_batch(layout_.buckets()[bucket].unit), bucket).first;
    for (const int span : layout_.buckets()[bucket].spans) {
      const int parameter = layout_.spans()[span].parameter;
      if (local_[parameter].zeroed) all[bucket].zeroed.push_back(parameter);
    }
  }
  return all;
}

// Every rank enqueues the same buckets, so that a shard is written in the very round in which the
// local sum that it aliases is read.
void GradientQueue::send_local_sums(const std::string& call) {
  std::string mine(layout_.units().size(), '0');
  for (int parameter = 0; parameter < std::ssize(local_); ++parameter) {
    if (local_[parameter].state == Reducer::State::kNone) continue;
    mine[layout_.parameters()[parameter].unit] = '1';
  }
  const auto all = shards_.all_gather_distinct(shards_.communicator(), call, mine);
  for (int unit = 0; unit < std::ssize(mine); ++unit) {
    if (std::ranges::any_of(all, [&](auto& has) { return has.value[unit] == '1'; }))
      send_local_sum(unit);
  }
  shards_.barrier(call);
}

void GradientQueue::finish(const std::string& call) {
  sent_.clear();
  sums_are_readable_ = true;
  if (shards_.store().policy().gradients == Placement::kWhole) send_local_sums(call);
  for (int parameter = 0; parameter < std::ssize(local_); ++parameter) {
    Local& local = local_[parameter];
    local.summed = shards_.reducer().has(parameter);
    most_passes_[parameter] = std::max(most_passes_[parameter], std::exchange(local.passes, 0));
  }
  shards_.reducer().finish_reduction(shards_.communicator().job_ranks());
}

}  // namespace aliquot
