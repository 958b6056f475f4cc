#include "optim/averaging.h"

#include <set>

namespace aliquot {

Averaging::Averaging(Shards& shards, Replicas& replicas, FusedOptimizer& optimizer)
    : shards_(shards),
      replicas_(replicas),
      optimizer_(optimizer),
      changed_(shards.layout().parameters().size(), '0') {}

void Averaging::mark_changed(int parameter) {
  const auto type = static_cast<at::ScalarType>(shards_.layout().parameters()[parameter].type);
  if (!c10::isIntegralType(type, true)) changed_[parameter] = '1';
}

void Averaging::average(StateKind state_kind, const std::vector<bool>& wanted,
                        const std::string& call) {
  ShardStore& store = shards_.store();
  const Layout& layout = store.layout();
  const bool weights = state_kind == StateKind::kWeights;
  const auto is_wide = [&](int unit) { return weights && is_half(layout.units()[unit].format); };
  std::set<int> units;
  for (int parameter = 0; parameter < std::ssize(wanted); ++parameter) {
    if (wanted[parameter]) units.insert(layout.parameters()[parameter].unit);
  }
  for (const int unit : units) {
    if (is_wide(unit)) store.ensure(StateKind::kWeightsLowBits, unit);
  }

  using Run = Replicas::Run;
  const auto lease = [&](const Run& run, Access access) {
    return run.lease(store, state_kind, is_wide(layout.parameters()[run.parameter].unit), access);
  };
  const auto read = [&](const Run& run, const at::Tensor& term) {
    Lease own = lease(run, Access::kRead);
    const auto [stored, low_bits] = own.values();
    sum({term}, {{{store.decoded(state_kind, stored), low_bits}, replicas_.share()}});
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
    const Stopwatch watch(shards_.times().reduce);
    replicas_.sum({.what = weights ? "weights" : "moments",
                   .wanted = [&](int parameter) { return wanted[parameter]; },
                   .read = read,
                   .write = write});
  }
  store.finish_writes();

  shards_.barrier(call);
  const bool whole_optimizer = store.policy().optimizer == Placement::kWhole;
  for (const int unit : units) {
    if (weights ? store.policy().weights == Placement::kWhole : whole_optimizer) {
      shards_.all_gather(state_kind, state_kind, unit);
    }
    if (whole_optimizer && is_wide(unit)) {
      shards_.all_gather(StateKind::kWeightsLowBits, StateKind::kWeightsLowBits, unit);
    }
  }
  shards_.barrier(call);
}

std::vector<int> Averaging::average_weights(const std::string& call) {
  std::vector<bool> wanted(changed_.size());
  for (const std::string& of_rank : shards_.world_all_gather_object(call, changed_)) {
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = wanted[i] || of_rank[i] == '1';
  }
  std::ranges::fill(changed_, '0');
  std::vector<int> parameters;
  for (int parameter = 0; parameter < std::ssize(wanted); ++parameter) {
    if (wanted[parameter]) parameters.push_back(parameter);
  }
  if (!parameters.empty()) average(StateKind::kWeights, wanted, call);
  return parameters;
}

void Averaging::average_moments(const std::string& call) {
  std::vector<FusedOptimizer::Progress> most(changed_.size());
  for (int parameter = 0; parameter < std::ssize(most); ++parameter) {
    most[parameter] = optimizer_.progress(parameter);
  }
  // A shard group that has had no gradient for a parameter has zeros for its moments.
  for (const auto& of_rank : shards_.world_all_gather_object(call, most)) {
    for (size_t i = 0; i < most.size(); ++i) {
      most[i] = {std::max(most[i].step, of_rank[i].step),
                 std::max(most[i].moments, of_rank[i].moments)};
    }
  }
  for (int parameter = 0; parameter < std::ssize(most); ++parameter) {
    optimizer_.resume(parameter, most[parameter]);
  }
  for (int moment = 0;; ++moment) {
    std::vector<bool> wanted(most.size());
    for (size_t i = 0; i < most.size(); ++i) wanted[i] = most[i].moments > moment;
    if (std::ranges::count(wanted, true) == 0) return;
    average(moment_state_kind(moment), wanted, call);
  }
}

}  // namespace aliquot
