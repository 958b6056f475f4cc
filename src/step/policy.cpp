#include "step/policy.h"

#include <iomanip>

#include "memory/pooling.h"
#include "model/agreement.h"
#include "model/state.h"
#include "step/delayed.h"
#include "step/hybrid.h"
#include "step/hybrid_in_backward.h"
#include "step/local_sgd.h"
#include "step/served.h"

namespace aliquot {

std::unique_ptr<StepPolicy> make_step_policy(ShardedModel& model, ShardedOptimizer& optimizer,
                                             const config::StepMode& mode) {
  if (const auto* served = std::get_if<config::Served>(&mode))
    return std::make_unique<Served>(model, optimizer, served->staleness);
  if (std::holds_alternative<config::Delayed>(mode))
    return std::make_unique<Delayed>(model, optimizer);
  const bool in_backward = model.shards().store().policy().optimizer_in_backward;
  const auto* local = std::get_if<config::LocalSgd>(&mode);
  if (local != nullptr && model.mesh()->grid().local_sgd) {
    if (in_backward) return std::make_unique<LocalSgd<InBackward>>(model, optimizer, local->period);
    return std::make_unique<LocalSgd<Synchronous>>(model, optimizer, local->period);
  }
  if (local != nullptr && model.rank() == 0) {
    notice(concat("all ranks are one group, so average_every= has nothing to average",
                  model.mesh()->grid().data > 1 ? "; shard_within= can divide them" : ""));
  }
  const bool hybrid = !model.mesh()->grid().shard_groups.empty();
  if (in_backward && hybrid) return std::make_unique<HybridInBackward>(model, optimizer);
  if (in_backward) return std::make_unique<InBackward>(model, optimizer);
  if (hybrid && !model.mesh()->shares_passes() &&
      model.shards().store().policy().gradients == Placement::kSharded) {
    return std::make_unique<Hybrid>(model, optimizer);
  }
  return std::make_unique<Synchronous>(model, optimizer);
}

StepPolicy::StepPolicy(ShardedModel& model, ShardedOptimizer& optimizer)
    : model_(model), optimizer_(optimizer) {
  model.listen(*this);
}

void StepPolicy::step(StepCall step) {
  model_.weights().require_shapes();
  step.fingerprint = describe_buffers(step.buffers);
  for (const ParameterGroup& group : step.groups) {
    for (const int parameter : group.parameters) model_.table().optimized[parameter] = true;
    const std::string name = concat(step.optimizer.name, "'s group ", &group - step.groups.data());
    step.fingerprint.push_back(concat(name, " has lr=", std::setprecision(17), group.lr));
    step.fingerprint.push_back(concat(name, " has ", group.parameters.size(),
                                      " parameters and settings with hash ", std::hex,
                                      hash_fingerprint({encode(group)})));
  }
  update(step);

  Gradients& gradients = model_.gradients();
  BufferBackup& backup = model_.params().buffer_backup();
  model_.weights().residency().forget_uses();
  if (gradients.any_taken() && !backup.is_taken()) backs_up_after_step_ = true;
  backup.reset(step.buffers);
  if (backs_up_after_step_) backup.take();
  gradients.end_step();
  for (const ParameterGroup& group : step.groups) {
    for (const int parameter : group.parameters) {
      gradients.mark_stepped(parameter);
      if (!model_.shards().local_shard(parameter).held)
        model_.weights().edits().note_copied(parameter, false);
    }
  }
  Pooling::end_step();
  optimizer_.clipper.raise_fault();
}

const Communicator& StepPolicy::reduce_gradients(const std::string& call,
                                                 const std::vector<std::string>& fingerprint) {
  if (const char* why = why_gradients_are_hidden()) fail(call, why);
  const Communicator& group = model_.mesh()->step_group();
  finish_gradients(call, model_.flush_and_synchronize(group, call, fingerprint).out_of_memory);
  return group;
}

void StepPolicy::mark_updated(int parameter) {
  model_.table().stepped[parameter] = true;
  model_.weights().bump_version(parameter);
}

LossTotals all_reduce_losses(const ShardedModel& model, const LossTotals& own,
                             const std::string& call) {
  const Stopwatch watch(model.shards().times().wait);
  std::vector<double> sums{own.loss, own.count, static_cast<double>(own.means),
                           static_cast<double>(own.sums)};
  if (model.mesh()->place().tensor > 0) sums.assign(sums.size(), 0);
  const auto divisors = model.mesh()->job().all_gather_and_sum(call, own.divisor, sums);
  const LossTotals all{sums[0], sums[1], std::llround(sums[2]), std::llround(sums[3]),
                       std::ranges::max(divisors, {}, &RankValue<double>::value).value};
  if (all.means > 0 && all.sums > 0)
    fail(
        "loss_fn returned a mean for some micro-batches and (sum, count) for others; use one form");
  return all;
}

}  // namespace aliquot
