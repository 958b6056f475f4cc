#include "step/synchronous.h"

#include "model/agreement.h"

namespace aliquot {

Synchronous::Synchronous(ShardedModel& model, ShardedOptimizer& optimizer)
    : StepPolicy(model, optimizer) {
  if (model.replicas() != nullptr && model.replicas()->any())
    replica_gradients_.emplace(model.shards(), *model.replicas());
}

void Synchronous::on_arrival() {
  if (replica_gradients_) replica_gradients_->require_little_drift();
}

int64_t Synchronous::buffer_bytes() const {
  return model().replicas() != nullptr ? model().replicas()->peak_bytes() : 0;
}

SyncReport Synchronous::finish_reduction(const Communicator& group, const std::string& call,
                                         const std::vector<std::string>& fingerprint) {
  const SyncReport report = model().flush_and_synchronize(group, call, fingerprint);
  skip_if_lost(group, report.out_of_memory, call);
  model().finish_gradients(call);
  return report;
}

void Synchronous::skip_if_lost(const Communicator& group, std::optional<int> out_of_memory,
                               const std::string& call) {
  if (!out_of_memory) return;
  Shards& shards = model().shards();
  const bool lost =
      model().gradients().faults().was_abandoned() || shards.reducer().was_cleared_unevenly();
  if (std::ranges::count(shards.all_gather_object(group, call, int{lost}), 1) > 0 ||
      shards.all_gather_distinct(group, call, shards.reducer().all_reduced_early()).size() > 1) {
    skip_step(group, *out_of_memory, call);
  }
}

void Synchronous::finish_gradients(const std::string& call, std::optional<int> out_of_memory) {
  const Communicator& group = model().mesh()->step_group();
  skip_if_lost(group, out_of_memory, call);
  model().finish_gradients(call);
  all_reduce_copies(group, call);
}

void Synchronous::skip_step(const Communicator& group, int rank, const std::string& call) {
  optimizer().clipper.skip_next_step(rank);
  model().gradients().clear_all();
  model().shards().barrier(group, call);
}

void Synchronous::all_reduce_copies(const Communicator& group, const std::string& call) {
  Gradients& gradients = model().gradients();
  const bool changed = all_reduced_at_ != gradients.changes();
  if (replica_gradients_)
    replica_gradients_->combine(group, changed, call, [&] { gradients.finish(call); });
  all_reduced_at_ = gradients.changes();
  gradients.mark_reduced();
}

LossTotals Synchronous::end_batch(const LossTotals& own, const StepOnMean& step) {
  const LossTotals all = all_reduce_losses(model(), own, kTrainStep);
  step(all.count / all.divisor);
  return all;
}

bool Synchronous::divide_gradients(double count) {
  const Mesh& mesh = *model().mesh();
  // The reduction has divided by the number of data-parallel ranks.
  if (count > 0) scale_gradients(mesh.grid().data_ranks(mesh.place().pipeline_rank) / count);
  return count > 0;
}

void Synchronous::scale_gradients(double factor) {
  finish_reduction(ranks(), kTrainStep);
  model().shards().reducer().scale(factor);
  // Other pipeline ranks may have had other factors.
  all_reduced_at_ = -1;
}

void Synchronous::update(const StepCall& step) {
  const Communicator& group = ranks();
  const SyncReport report = finish_reduction(group, kStep, step.fingerprint);
  all_reduce_copies(group, kStep);
  const bool takes_step = optimizer().clipper.clip(group, step.optimizer, report);
  const at::Tensor factor = optimizer().clipper.device_factor();
  BufferBackup& backup = model().params().buffer_backup();
  if (!takes_step) backup.restore(step.buffers);
  if (factor.defined() && !step.buffers.empty()) backup.restore(step.buffers, factor.isnan().all());
  copy_buffers_from_leader(model().shards(), step.buffers, !model().mesh()->grid().local_sgd);
  if (takes_step) apply_gradients(group, step);
}

void Synchronous::apply_gradients(const Communicator& group, const StepCall& step) {
  Shards& shards = model().shards();
  const std::vector<int> changed = take_gradients(shards.reducer(), step.groups);
  for (const int parameter : changed) mark_updated(parameter);
  if (step.optimizer.unfused_step) return optimizer().unfused.step(step.optimizer, group);
  std::vector<int> stored = changed;
  std::erase_if(stored, [&](int parameter) {
    const auto is_spent = [&](int span) { return shards.reducer().sum_of(span).spent; };
    return std::ranges::all_of(shards.layout().parameters()[parameter].spans, is_spent);
  });
  const auto gathers = model().all_gather_gradients(stored);
  const auto await_gradients = [&](int unit) {
    const Stopwatch watch(shards.times().wait);
    if (gathers.contains(unit)) shards.wait(gathers.at(unit), "the other ranks' gradients");
  };
  optimizer().fused->step(step.groups, all_reduce_among(shards, group, kStep),
                          optimizer().clipper.device_factor(),
                          {await_gradients, [&](int unit) { model().start_publishing(unit); }});
  model().publish_weights(changed, kStep);
}

}  // namespace aliquot
