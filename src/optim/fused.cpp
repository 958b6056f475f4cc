#include "optim/fused.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>

#include "optim/compute.h"
#include "optim/threads.h"

namespace aliquot {
namespace {

struct PieceTask {
  int parameter = 0;
  Update update;
  ShardStore::Piece piece;
  /// Undefined if the gradients are in the shards.
  Values gradients = {};
  Squares squares = {};
};

/// What this rank updates. A CPU cuts alike in every tier, so that LAMB's sums have one order.
std::vector<ShardStore::Piece> pieces_to_update(const ShardStore& store, int parameter) {
  const Policy& policy = store.policy();
  const bool on_device =
      !store.device().is_cpu() && policy.locations.farthest() == Location::kDevice;
  return store.pieces(parameter, policy.optimizer,
                      on_device ? INT64_MAX : update_elements(store.layout()));
}

/// Also allocates the state buffers that the update needs.
Update prepare_update(ShardStore& store, const ParameterGroup& group, int parameter, int64_t step) {
  const int unit = store.layout().parameters()[parameter].unit;
  store.ensure_low_bits(unit);
  for (int i = 0; i < moment_count(group.rule()); ++i) store.ensure(moment_state_kind(i), unit);
  Update update = group.update(step);
  if (store.policy().byte_moments) {
    update.rule = Rule::kByteAdam;
    update.seed = scramble(scramble(parameter) + static_cast<uint32_t>(step));
  }
  return update;
}

void run(Shards& shards, std::vector<PieceTask>& tasks, const at::Tensor& factor = {}) {
  ShardStore& store = shards.store();
  // Weights and gradients are fewer bytes to bring to the moments than the reverse.
  const at::Device where = store.is_offloaded(StateKind::kFirstMoment) ? at::kCPU : store.device();
  // at::set_num_threads would change the count of other threads too, and of libraries.
  const int threads = at::get_num_threads();
  const auto restore_threads = c10::make_scope_exit([&] { omp_set_num_threads(threads); });
  if (where.is_cpu() && !store.device().is_cpu())
    omp_set_num_threads(
        offloaded_update_threads(threads, omp_get_num_procs(), process_environment));
  const auto start = [&](size_t index, Leases& leases) {
    const PieceTask& task = tasks[index];
    const auto read_under = [&](Rule rule) {
      return task.update.rule == rule ? Access::kRead : Access::kUpdate;
    };
    const int moments = moment_count(task.update.rule);
    leases.reserve(2 + moments);
    leases.push_back(store.lease_masters(task.piece, read_under(Rule::kLambMeasure), where));
    leases.push_back(task.gradients.stored.defined() ? Lease()
                                                     : shards.lease_gradients(task.piece, where));
    for (int i = 0; i < moments; ++i) {
      leases.push_back(store.lease(moment_state_kind(i), false, task.piece,
                                   read_under(Rule::kLambApply), where));
    }
  };
  stream_leases(tasks.size(), store.bytes_ahead(), start, [&](size_t index, std::span<Leases> run) {
    std::vector<UpdateOperands> all;
    for (Leases& leases : run) {
      const PieceTask& task = tasks[index + all.size()];
      const Values& given = task.gradients;
      const Values gradients = given.stored.defined() ? given.to(where) : leases[1].values();
      all.push_back(
          {task.update, leases[0].values(), gradients, {}, task.piece.in_parameter.begin});
      for (size_t i = 2; i < leases.size(); ++i) all.back().moments.at(i - 2) = leases[i].tensor();
    }
    for (const Squares& squares : compute_updates(all, factor)) tasks[index++].squares = squares;
  });
  store.finish_writes();
}

/// LAMB's second half: each tensor moves by lr * |weight| / |direction|, or by lr if either is 0.
void finish_lamb(Shards& shards, std::vector<PieceTask>& tasks, const AllReduce& all_reduce) {
  std::erase_if(tasks, [](auto& task) { return task.update.rule != Rule::kLambMeasure; });
  std::vector<Squares> own(shards.layout().parameters().size());
  const bool whole = shards.store().policy().optimizer == Placement::kWhole;
  const bool alone = whole && shards.mesh().is_flat();
  const bool counts = !whole || alone || shards.communicator().rank() == 0;
  for (const PieceTask& task : tasks) {
    // Copies take one group's sums, as their own would differ by rounding.
    if (counts && shards.local_shard(task.parameter).counted) own[task.parameter] += task.squares;
  }
  std::vector<double> sums;
  for (const Squares& each : own) sums.insert(sums.end(), {each.weight, each.direction});
  if (!alone) sums = all_reduce(sums);
  for (PieceTask& task : tasks) {
    const Squares total{sums[size_t{2} * task.parameter], sums[size_t{2} * task.parameter + 1]};
    task.update.rule = Rule::kLambApply;
    if (total.weight > 0 && total.direction > 0) {
      task.update.rate *= static_cast<float>(std::sqrt(total.weight / total.direction));
    }
  }
  run(shards, tasks);
}

}  // namespace

std::vector<int> take_gradients(Reducer& reducer, const std::vector<ParameterGroup>& groups) {
  std::vector<int> taken;
  for (const ParameterGroup& group : groups) {
    std::ranges::copy_if(group.parameters, std::back_inserter(taken),
                         [&](int parameter) { return reducer.has(parameter); });
  }
  for (const int parameter : taken) reducer.mark_applied(parameter);
  return taken;
}

void FusedOptimizer::step(const std::vector<ParameterGroup>& groups, const AllReduce& all_reduce,
                          const at::Tensor& factor, const UnitHooks& hooks) {
  ShardStore& store = shards_.store();
  if (factor.defined()) progress_before_ = progress_;
  const bool lamb = std::ranges::count(groups, Algorithm::kLamb, &ParameterGroup::algorithm) > 0;
  // A unit's all-gather can overlap with the other units' updates, unless both need the staging
  // buffer.
  const Policy& policy = store.policy();
  const bool by_unit = !lamb && policy.weights == Placement::kWhole && store.layout().ranks() > 1 &&
                       policy.locations.farthest() == Location::kDevice;
  struct Round {
    std::set<int> units;
    std::vector<PieceTask> tasks;
  };
  std::map<int, Round> rounds;
  if (lamb) rounds[0] = {};
  for (const ParameterGroup& group : groups) {
    const int moments = moment_count(group.rule());
    for (const int parameter : group.parameters) {
      if (!shards_.reducer().has(parameter)) continue;
      const int unit = store.layout().parameters()[parameter].unit;
      auto& [units, tasks] = rounds[by_unit ? unit : 0];
      units.insert(unit);
      Progress& progress = progress_[parameter];
      if (moments > 0) progress = {progress.step + 1, std::max(progress.moments, moments)};
      const Update update = prepare_update(store, group, parameter, progress.step);
      for (const ShardStore::Piece& piece : pieces_to_update(store, parameter)) {
        const Reducer::Sum& sum = shards_.reducer().sum_of(piece.span);
        if (sum.spent) continue;
        tasks.push_back({parameter, update, piece});
        tasks.back().update.gradient_factor *= static_cast<float>(sum.factor);
      }
    }
  }
  for (auto& [first, round] : rounds) {
    std::ranges::for_each(round.units, hooks.before);
    {
      const Stopwatch watch(shards_.times().update);
      run(shards_, round.tasks, factor);
    }
    if (lamb) finish_lamb(shards_, round.tasks, all_reduce);
    std::ranges::for_each(round.units, hooks.after);
  }
}

void FusedOptimizer::step_span(const ParameterGroup& group, int span, const Values& gradients,
                               double factor) {
  ShardStore& store = shards_.store();
  const int parameter = store.layout().spans()[span].parameter;
  Progress& progress = progress_[parameter];
  // The step may never be counted, and `resume` must then know to clear these.
  progress.moments = std::max(progress.moments, moment_count(group.rule()));
  Update update = prepare_update(store, group, parameter, progress.step + 1);
  update.gradient_factor *= static_cast<float>(factor);
  const int64_t first = store.held(store.policy().optimizer, span).begin;
  std::vector<PieceTask> tasks;
  for (const ShardStore::Piece& piece : pieces_to_update(store, parameter)) {
    if (piece.span != span) continue;
    tasks.push_back({parameter, update, piece, gradients.part(piece.range.shifted(-first))});
  }
  run(shards_, tasks);
}

at::Tensor FusedOptimizer::read_moment(int parameter, int moment) {
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  const ShardStore& store = shards_.store();
  const StateKind state_kind = moment_state_kind(moment);
  const auto options = at::TensorOptions(store.type(state_kind, entry.unit)).device(store.device());
  return store.decoded(state_kind, entry.range.empty()
                                       ? at::zeros({0}, options)
                                       : shards_.read(state_kind, entry.unit, entry.range).clone());
}

void FusedOptimizer::write_state(int parameter, const State& state) {
  const int given = static_cast<int>(state.moments.size());
  resume(parameter, {state.step, given});
  for (int i = 0; i < given; ++i)
    shards_.store().write(moment_state_kind(i), parameter, state.moments[i]);
}

void FusedOptimizer::resume(int parameter, Progress progress) {
  ShardStore& store = shards_.store();
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  for (int i = 0; i < progress.moments; ++i) store.ensure(moment_state_kind(i), entry.unit);
  for (int i = progress.moments; i < progress_[parameter].moments; ++i) {
    const at::Tensor zero = at::zeros({1}, store.device());
    store.write(moment_state_kind(i), parameter, zero.expand({entry.numel()}));
  }
  progress_[parameter] = progress;
}

}  // namespace aliquot
