#include "optim/in_backward_update.h"

namespace aliquot {

InBackwardUpdate::InBackwardUpdate(Shards& shards, std::shared_ptr<FusedOptimizer> optimizer)
    : shards_(shards), optimizer_(std::move(optimizer)) {
  const ShardStore& store = shards.store();
  const bool gathers = store.policy().optimizer == Placement::kWhole && layout_.ranks() > 1;
  bucket_ = store.new_buffer(gathers ? layout_.send_bytes() : 0);
}

void InBackwardUpdate::set_groups(std::vector<ParameterGroup> groups) {
  groups_ = std::move(groups);
  group_of_.clear();
  for (int group = 0; group < std::ssize(groups_); ++group) {
    for (const int parameter : groups_[group].parameters) group_of_[parameter] = group;
  }
}

void InBackwardUpdate::apply(int span, const Values& gradients, double factor) {
  const int group = group_of_.at(layout_.spans()[span].parameter);
  optimizer_->step_span(groups_[group], span, gradients, factor);
}

at::Tensor InBackwardUpdate::in_bucket(int span, Range range) const {
  const Layout::Bucket& bucket = layout_.buckets()[layout_.spans()[span].bucket];
  const at::ScalarType type = shards_.store().type(StateKind::kGradients, bucket.unit);
  return part(Slicer(bucket_.tensor).take(bucket.range.size(), type),
              range.shifted(-bucket.range.begin));
}

void InBackwardUpdate::on_sum(int span, const Values& sum, double factor) {
  if (buffer_bytes() == 0) return apply(span, sum, factor);
  in_bucket(span, layout_.piece(span, shards_.store().rank())).copy_(sum.stored);
  waiting_[span] = factor;
}

// All ranks have brought these spans, so the round had one bucket.
void InBackwardUpdate::after_round() {
  apply_waiting([](const std::function<void()>& fill) { fill(); });
}

void InBackwardUpdate::apply_stored(const std::set<int>& parameters, const std::string& call) {
  std::map<int, std::vector<int>> by_bucket;
  for (const int parameter : parameters) {
    for (const int span : layout_.parameters()[parameter].spans)
      by_bucket[layout_.spans()[span].bucket].push_back(span);
  }
  for (const auto& [bucket, spans] : by_bucket) {
    for (const int span : spans) shards_.reducer().spend(span);
    apply_waiting(
        [&](const auto& fill) { shards_.run_together("the other ranks' gradients", fill); });
  }
  // No rank may fetch from a shard that is being updated.
  shards_.barrier(call);
  shards_.reducer().release_spent();
}

void InBackwardUpdate::apply_waiting(
    const std::function<void(const std::function<void()>&)>& on_worker) {
  if (waiting_.empty()) return;
  const int first = waiting_.begin()->first;
  const int bucket = layout_.spans()[first].bucket;
  on_worker([&shards = shards_, bucket, whole = in_bucket(first, layout_.buckets()[bucket].range)] {
    shards.gatherer().fill(bucket, whole);
  });
  for (const auto& [span, factor] : std::exchange(waiting_, {}))
    apply(span, {in_bucket(span, layout_.spans()[span].range)}, factor);
}

}  // namespace aliquot
