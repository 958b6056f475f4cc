#include "engine/arrange.h"

#include <numeric>
#include <set>

#include "base/error.h"
#include "base/kinds.h"
#include "engine/link_options.h"
#include "engine/offload.h"
#include "model/sharded_model.h"
#include "pipeline/costs.h"
#include "pipeline/executor.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

/// About what recomputing leaves of a stage's activations.
constexpr double kRecomputedShare = 0.15;

std::string divisors_of(int count) {
  std::vector<std::string> divisors;
  for (int each = 1; each <= count; ++each) {
    if (count % each == 0) divisors.push_back(concat(each));
  }
  return join_words(divisors, "or");
}

std::vector<NamedCut> name_cuts(const ModelSpec& model, const Blueprint& blueprint,
                                const Options& options) {
  std::vector<NamedCut> cuts;
  cuts.reserve(options.cuts.size());
  for (const std::string& pattern : options.cuts) {
    NamedCut& cut = cuts.emplace_back(NamedCut{pattern, {}, {}});
    for (const auto& [name, tensor] : model.parameters) {
      if (!lies_under(name, pattern)) continue;
      const int parameter = blueprint.index_of(tensor);
      (blueprint.specs[parameter].name == name ? cut.parameters : cut.tied).push_back(parameter);
    }
  }
  return cuts;
}

/// With no example, modules are taken to run in the order in which they were added.
StagePlan cut_in_order(const ModelSpec& model, const Blueprint& blueprint, const Options& options) {
  StagePlan plan;
  plan.ends.resize(options.cuts.size());
  plan.users.resize(blueprint.size());
  int stage = 0;
  bool has_weights = false;
  for (const auto& [name, tensor] : model.parameters) {
    if (has_weights && stage + 1 < plan.stages() && lies_under(name, options.cuts[stage])) ++stage;
    has_weights = stage + 1 == plan.stages() || !lies_under(name, options.cuts[stage]);
    std::vector<int>& users = plan.users[blueprint.index_of(tensor)];
    if (users.empty() || users.back() != stage) users.push_back(stage);
  }
  if (stage + 1 < plan.stages()) {
    fail<OptionError>(
        "cuts names \"", options.cuts[stage],
        "\", which leaves the stage before it with no weights; name the first module "
        "of each stage but the first, in order. If modules do not run in the order in "
        "which they were added, pass example=");
  }
  return plan;
}

/// Stages that update at different times cannot keep copies of a parameter.
void lend_tied(StagePlan& plan, int positions) {
  for (int parameter = 0; parameter < std::ssize(plan.users); ++parameter) {
    std::vector<int>& users = plan.users[parameter];
    if (users.size() < 2 || positions == 1) continue;
    users = {0};
    plan.lent.push_back(parameter);
    for (StagePlan::End& end : plan.ends) {
      if (end.parameter == parameter) end = {};
    }
  }
}

std::string describe_splits(const Blueprint& blueprint, const std::vector<Split>& splits,
                            int ranks) {
  int64_t all = 0;
  int64_t whole = 0;
  size_t largest = splits.size();
  for (size_t i = 0; i < splits.size(); ++i) {
    const int64_t elements = blueprint.specs[i].numel();
    all += elements;
    if (!splits[i].is_whole()) continue;
    whole += elements;
    if (largest == splits.size() || elements > blueprint.specs[largest].numel()) largest = i;
  }
  std::string text =
      concat("tensor=", ranks, ": ", 100 * (all - whole) / all, "% of the weights are split");
  if (whole > 0) text += concat("; the largest that is whole is ", blueprint.specs[largest].name);
  if (2 * whole > all) notice(text + ". tensor_plan= can split more");
  return text;
}

Arranged decide(const ModelSpec& model, const Blueprint& blueprint, const Options& options,
                const Hosts& hosts) {
  const int ranks = hosts.ranks();
  Grid grid = make_grid(options, ranks);
  const std::vector<Split> splits = splits_of(model, blueprint, options);

  StagePlan plan;
  if (options.pipeline > 1 && model.example) {
    const auto loss = [&] {
      at::Tensor value = model.example();
      check_loss(value);
      return value;
    };
    CuttingRequest request = request_cuts(blueprint, splits, grid, hosts, options);
    request.named = name_cuts(model, blueprint, options);
    Cutting cutting = choose_cuts(
        outline_program({loss, blueprint.tensors, splits, model.buffers,
                         blueprint.mixed || options.precision != "fp32", blueprint.device}),
        request);
    plan = std::move(cutting.plan);
    grid.replicas = std::move(cutting.replicas);
  } else {
    plan = cut_in_order(model, blueprint, options);
  }
  const Schedule schedule = schedule_named(options.schedule);
  check_shape(schedule, {grid.replicas, chunks_of(options)});
  place_on_hosts(grid, hosts, options);
  if (is_asynchronous(schedule)) lend_tied(plan, grid.positions());

  if (options.tensor > 1) {
    plan.explanation +=
        (plan.explanation.empty() ? "" : "\n") + describe_splits(blueprint, splits, options.tensor);
  }

  std::vector<Holding> holdings = holdings_of(plan, splits, grid.positions());
  return {{std::move(grid), std::move(holdings)}, std::move(plan)};
}

}  // namespace

Grid make_grid(const Options& options, int ranks) {
  if (ranks % options.tensor != 0) {
    fail<OptionError>("tensor=", options.tensor, " does not divide ", counted(ranks, "rank"),
                      "; use ", divisors_of(ranks));
  }
  const int left = ranks / options.tensor;
  const std::string those = counted(ranks, "rank");
  const std::string times = options.tensor > 1 ? concat(" times tensor=", options.tensor) : "";
  Grid grid{1, options.replicas.value_or(std::vector(options.pipeline, 1)), options.tensor};
  if (grid.replicas.empty()) {
    if (options.pipeline > left)
      fail<OptionError>("pipeline=", options.pipeline, times, " is more than ", those);
    return grid;
  }
  const int64_t workers = std::accumulate(grid.replicas.begin(), grid.replicas.end(), int64_t{0});
  if (left % workers != 0) {
    fail<OptionError>(options.replicas ? "the sum of replicas, " : "pipeline=", workers,
                      options.replicas ? "," : "", times, " does not divide ", those, "; use ",
                      divisors_of(left));
  }
  grid.data = static_cast<int>(left / workers);
  return grid;
}

std::vector<Split> splits_of(const ModelSpec& model, const Blueprint& blueprint,
                             const Options& options) {
  std::vector<Split> splits(blueprint.size());
  const std::vector<Split> by_name =
      plan_splits(model.parameters, options.tensor, options.tensor_plan, model.tensor_hints);
  for (size_t i = 0; i < by_name.size(); ++i) {
    splits[blueprint.index_of(model.parameters[i].tensor)] = by_name[i];
  }
  return splits;
}

CuttingRequest request_cuts(const Blueprint& blueprint, const std::vector<Split>& splits,
                            const Grid& grid, const Hosts& hosts, const Options& options) {
  const Schedule schedule = schedule_named(options.schedule);
  CuttingRequest request;
  request.partition = {.schedule = schedule,
                       .positions = options.pipeline,
                       .chunks = chunks_of(options),
                       .replicas = grid.replicas,
                       .workers = hosts.ranks() / grid.tensor / grid.data,
                       .bandwidth = speeds_of(blueprint.device).link_bytes,
                       .memory = options.memory,
                       .sharded = options.stage > 0,
                       .micro_batches = usual_micro_batches(options)};
  Policy policy = policy_of(options, hosts);
  policy.locations = locations_of(options, blueprint.device);
  policy.separate_sums = policy.separate_sums && grid.data > 1;
  const int64_t owners = ranks_that_shard(options, grid, hosts);
  for (size_t i = 0; i < blueprint.specs.size(); ++i) {
    const ParameterSpec& spec = blueprint.specs[i];
    const int64_t elements = spec.numel() / (splits[i].is_whole() ? 1 : grid.tensor);
    const int64_t bytes = elements * spec.element_bytes;
    const Footprint all = predict_state(
        {elements, elements / owners, spec.format, spec.element_bytes, spec.trainable}, policy,
        blueprint.moments);
    int64_t state = 0;
    for (const Kind kind : kStateKinds)
      state += policy.locations.of(kind) == Location::kDevice ? all[kind] : 0;
    request.names.push_back(spec.name);
    request.parameters.push_back({state, spec.trainable ? bytes : 0});
    if (blueprint.tensors[i].element_size() > spec.element_bytes) request.activation_share = 0.5;
  }
  if (options.activations != "keep") request.kept_share = kRecomputedShare;
  return request;
}

std::vector<Holding> holdings_of(const StagePlan& plan, const std::vector<Split>& splits,
                                 int positions) {
  std::vector<Holding> holdings(splits.size());
  for (size_t parameter = 0; parameter < holdings.size(); ++parameter) {
    std::set<int> keepers;
    for (const int stage : plan.users[parameter]) keepers.insert(stage % positions);
    holdings[parameter] = {{keepers.begin(), keepers.end()}, splits[parameter]};
  }
  return holdings;
}

Arranged arrange(const Channel& world, const ModelSpec& model, const Blueprint& blueprint,
                 const Options& options) {
  if (options.pipeline == 1 && options.tensor == 1) {
    return decide(model, blueprint, options, world.hosts());
  }
  std::string decision;
  std::string problem;
  std::exception_ptr thrown;
  try {
    if (world.rank() == 0) decision = encode(decide(model, blueprint, options, world.hosts()));
  } catch (const c10::Error& error) {
    problem = error.what_without_backtrace();
    thrown = std::current_exception();
  } catch (const std::exception& error) {
    problem = error.what();
    thrown = std::current_exception();
  }
  const std::vector<std::string> decided =
      world.meet(kPrepare, std::vector{decision, problem}).front();
  if (thrown) std::rethrow_exception(thrown);
  if (!decided.back().empty()) fail<OptionError>(decided.back());
  return decode<Arranged>(decided.front());
}

}  // namespace aliquot
