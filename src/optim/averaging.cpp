#include "optim/averaging.h"

#include <map>

namespace aliquot {
namespace {

void average_state(Shards& shards, Replicas& replicas, StateKind state_kind,
                   const std::set<int>& parameters, const std::string& call) {
  ShardStore& store = shards.store();
  const bool weights = state_kind == StateKind::kWeights;
  std::map<int, bool> wide_by_unit;
  for (const int parameter : parameters) {
    const int unit = store.layout().parameters()[parameter].unit;
    wide_by_unit[unit] = weights && store.ensure_low_bits(unit);
  }

  using Run = Replicas::Run;
  const auto lease = [&](const Run& run, Access access) {
    return weights ? store.lease_masters(run, access) : store.lease(state_kind, false, run, access);
  };
  const auto read = [&](const Run& run, const at::Tensor& term) {
    Lease own = lease(run, Access::kRead);
    const auto [stored, low_bits] = own.values();
    sum({term}, {{{store.decoded(state_kind, stored), low_bits}, replicas.share()}});
  };
  const auto write = [&](const Run& run, const std::vector<Addend>& addends) {
    Lease own = lease(run, Access::kWrite);
    if (store.is_coded(state_kind)) {
      const at::Tensor mean = own.tensor().new_empty({run.range.size()}, at::kFloat);
      sum({mean}, addends);
      own.tensor().copy_(store.coded(state_kind, mean));
    } else {
      sum(own.values(), addends);
    }
  };
  {
    const Stopwatch watch(shards.times().reduce);
    const auto wanted = [&](int parameter) { return parameters.contains(parameter); };
    replicas.sum({weights ? "weights" : "moments", /*averages=*/true, wanted, read, write});
  }
  store.finish_writes();

  shards.barrier(call);
  const Policy& policy = store.policy();
  for (const auto& [unit, wide] : wide_by_unit) {
    if ((weights ? policy.weights : policy.optimizer) == Placement::kWhole)
      shards.all_gather(state_kind, state_kind, unit);
    if (wide && policy.optimizer == Placement::kWhole)
      shards.all_gather(StateKind::kWeightsLowBits, StateKind::kWeightsLowBits, unit);
  }
  shards.barrier(call);
}

}  // namespace

std::vector<int> average_weights(Shards& shards, Replicas& replicas, const std::set<int>& changed,
                                 const std::string& call) {
  std::set<int> all;
  for (std::set<int>& of_rank : shards.world_all_gather_object(call, changed)) all.merge(of_rank);
  std::erase_if(all, [&](int parameter) {
    const auto type = static_cast<at::ScalarType>(shards.layout().parameters()[parameter].type);
    return c10::isIntegralType(type, true);
  });
  if (!all.empty()) average_state(shards, replicas, StateKind::kWeights, all, call);
  return {all.begin(), all.end()};
}

void average_moments(Shards& shards, Replicas& replicas, FusedOptimizer& optimizer,
                     const std::string& call) {
  const auto all = shards.world_all_gather_object(call, optimizer.progress());
  std::map<StateKind, std::set<int>> by_moment;
  for (int parameter = 0; parameter < std::ssize(optimizer.progress()); ++parameter) {
    if (!shards.local_shard(parameter).held) continue;
    FusedOptimizer::Progress most;
    for (const auto& of_rank : all) {
      most = {std::max(most.step, of_rank[parameter].step),
              std::max(most.moments, of_rank[parameter].moments)};
    }
    // A shard group that has had no gradient for a parameter has zeros for its moments.
    optimizer.resume(parameter, most);
    for (int i = 0; i < most.moments; ++i) by_moment[moment_state_kind(i)].insert(parameter);
  }
  for (const auto& [state_kind, parameters] : by_moment)
    average_state(shards, replicas, state_kind, parameters, call);
}

}  // namespace aliquot
