#include "engine/arrange.h"

#include <numeric>
#include <set>

#include "base/error.h"
#include "base/kinds.h"
#include "engine/offload.h"
#include "graph/costs.h"
#include "model/sharded_model.h"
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

NamedCut name_cut(const ModelSpec& model, const Blueprint& blueprint, const std::string& pattern) {
  NamedCut cut{pattern, {}, {}};
  for (const auto& [name, tensor] : model.parameters) {
    if (!lies_under(name, pattern)) continue;
    const int parameter = blueprint.table.index_of(tensor);
    (blueprint.specs[parameter].name == name ? cut.parameters : cut.tied).push_back(parameter);
  }
  return cut;
}

/// With no example, modules are taken to run in the order in which they were added.
StagePlan cut_in_order(const ModelSpec& model, const Blueprint& blueprint) {
  const std::vector<std::string>& cuts = blueprint.config.pipeline.cuts;
  StagePlan plan;
  plan.ends.resize(cuts.size());
  plan.users.resize(blueprint.table.size());
  int stage = 0;
  bool has_weights = false;
  for (const auto& [name, tensor] : model.parameters) {
    if (has_weights && stage + 1 < plan.stages() && lies_under(name, cuts[stage])) ++stage;
    has_weights = stage + 1 == plan.stages() || !lies_under(name, cuts[stage]);
    std::vector<int>& users = plan.users[blueprint.table.index_of(tensor)];
    if (users.empty() || users.back() != stage) users.push_back(stage);
  }
  if (stage + 1 < plan.stages()) {
    fail<OptionError>(
        "cuts names \"", cuts[stage],
        "\", which leaves the stage before it with no weights; name the first module "
        "of each stage but the first, in order. If modules do not run in the order in "
        "which they were added, pass example=");
  }
  return plan;
}

void require_uncut(const StagePlan& plan, const Blueprint& blueprint) {
  for (const ExpertModule& module : blueprint.experts) {
    const auto differs = [&](int each) {
      return plan.users[each] != plan.users[module.uncut.front()];
    };
    if (std::ranges::any_of(module.uncut, differs))
      fail<OptionError>("cuts divides the layer of '", module.name,
                        "', which experts= runs as one; cut between layers");
  }
}

/// Stages that update at different times cannot keep copies of a parameter.
void forward_tied(StagePlan& plan, int pipeline_ranks) {
  for (int parameter = 0; parameter < std::ssize(plan.users); ++parameter) {
    std::vector<int>& users = plan.users[parameter];
    if (users.size() < 2 || pipeline_ranks == 1) continue;
    users = {0};
    plan.forwarded.push_back(parameter);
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

/// Gives the ranks their mesh coordinates, and divides them into HSDP shard groups.
void place_on_hosts(Grid& grid, const Hosts& hosts, const Config& config) {
  using Span = config::ShardGroup::Span;
  const auto [span, size] = config.shard_group;
  grid.local_sgd = config.steps<config::LocalSgd>();
  grid.order_by_host(hosts);
  if (span == Span::kHost) grid.divide_by(hosts);
  if (span == Span::kRanks) {
    for (int pipeline_rank = 0; pipeline_rank < grid.pipeline_ranks(); ++pipeline_rank) {
      const int ranks = grid.local_sgd ? grid.data : grid.data_ranks(pipeline_rank);
      if (ranks % size == 0) continue;
      fail<OptionError>("shard_within=", size, " does not divide the ", ranks,
                        " data-parallel ranks; use a number that does, or \"host\"");
    }
    grid.divide_by(size);
  }
  grid.local_sgd = grid.local_sgd && !grid.shard_groups.empty();
  for (const int leader : grid.leaders(0, 0)) {
    const auto ranks = static_cast<int>(grid.data_group(leader).size());
    if (ranks % grid.experts == 0) continue;
    fail<OptionError>("experts=", grid.experts, " does not divide the ", counted(ranks, "rank"),
                      " of a group of shard_within; use ", divisors_of(ranks));
  }
}

Arranged decide(const ModelSpec& model, const Blueprint& blueprint, const Hosts& hosts) {
  const Config& config = blueprint.config;
  const int ranks = hosts.ranks();
  Grid grid = make_grid(config, ranks);
  const std::vector<Split> splits = splits_of(model, blueprint, config);

  StagePlan plan;
  if (config.pipeline.ranks > 1 && model.example) {
    const auto loss = [&] {
      at::Tensor value = model.example();
      check_loss(value);
      return value;
    };
    CuttingRequest request = request_cuts(blueprint, splits, grid, hosts, config);
    for (const std::string& pattern : config.pipeline.cuts)
      request.named.push_back(name_cut(model, blueprint, pattern));
    const bool mixed = blueprint.mixed || config.precision != Format::kF32;
    const OperatorGraph graph = trace_operator_graph(
        {loss, blueprint.table.tensors, splits, model.buffers, mixed, blueprint.device});
    Cutting cutting = choose_cuts(graph, request);
    plan = std::move(cutting.plan);
    grid.replicas = std::move(cutting.replicas);
  } else {
    plan = cut_in_order(model, blueprint);
    require_uncut(plan, blueprint);
  }
  check_shape(config.pipeline.schedule, {grid.replicas, config.pipeline.chunks});
  place_on_hosts(grid, hosts, config);
  if (is_asynchronous(config.pipeline.schedule)) forward_tied(plan, grid.pipeline_ranks());

  if (config.tensor > 1) {
    plan.explanation +=
        (plan.explanation.empty() ? "" : "\n") + describe_splits(blueprint, splits, config.tensor);
  }

  std::vector<ParameterPlacement> placements = placements_of(plan, splits, grid.pipeline_ranks());
  return {{std::move(grid), std::move(placements)}, std::move(plan)};
}

}  // namespace

Grid make_grid(const Config& config, int ranks) {
  if (ranks % config.tensor != 0) {
    fail<OptionError>("tensor=", config.tensor, " does not divide ", counted(ranks, "rank"),
                      "; use ", divisors_of(ranks));
  }
  const int left = ranks / config.tensor;
  const std::string those = counted(ranks, "rank");
  const std::string times = config.tensor > 1 ? concat(" times tensor=", config.tensor) : "";
  Grid grid{1, config.pipeline.replicas, config.tensor};
  grid.context = config.context;
  grid.experts = config.experts.value_or(1);
  if (grid.replicas.empty()) {
    if (config.pipeline.ranks > left)
      fail<OptionError>("pipeline=", config.pipeline.ranks, times, " is more than ", those);
    return grid;
  }
  const int64_t workers = std::accumulate(grid.replicas.begin(), grid.replicas.end(), int64_t{0});
  if (left % workers != 0) {
    fail<OptionError>(config.given.replicas ? "the sum of replicas, " : "pipeline=", workers,
                      config.given.replicas ? "," : "", times, " does not divide ", those, "; use ",
                      divisors_of(left));
  }
  grid.data = static_cast<int>(left / workers);
  for (const auto& [name, size] : {std::pair("context", grid.context), {"experts", grid.experts}}) {
    if (grid.data % size == 0) continue;
    fail<OptionError>(
        name, "=", size, " does not divide ", counted(grid.data, "data-parallel rank"),
        grid.data < ranks ? concat(", which is what pipeline= and tensor= leave of ", ranks) : "",
        "; use ", divisors_of(grid.data));
  }
  return grid;
}

std::vector<Split> splits_of(const ModelSpec& model, const Blueprint& blueprint,
                             const Config& config) {
  std::vector<Split> splits(blueprint.table.size());
  const std::vector<Split> by_name =
      plan_splits(model.parameters, config.tensor, config.tensor_plan, model.tensor_hints);
  for (size_t i = 0; i < by_name.size(); ++i) {
    const int parameter = blueprint.table.index_of(model.parameters[i].tensor);
    if (blueprint.specs[parameter].expert.count == 0) splits[parameter] = by_name[i];
  }
  return splits;
}

CuttingRequest request_cuts(const Blueprint& blueprint, const std::vector<Split>& splits,
                            const Grid& grid, const Hosts& hosts, const Config& config) {
  CuttingRequest request;
  for (const ExpertModule& module : blueprint.experts) request.uncut.push_back(module.uncut);
  request.partition = {.schedule = config.pipeline.schedule,
                       .pipeline_ranks = config.pipeline.ranks,
                       .chunks = config.pipeline.chunks,
                       .replicas = grid.replicas,
                       .workers = hosts.ranks() / grid.tensor / grid.data,
                       .bandwidth = speeds_of(blueprint.device).link_bytes,
                       .memory = config.memory,
                       .sharded = config.policy.optimizer == Placement::kSharded,
                       .micro_batches = config.pipeline.usual_micro_batches()};
  Policy policy = config.policy_on(hosts);
  policy.locations = locations_of(config, blueprint.device);
  policy.separate_sums = policy.separate_sums && grid.data > 1;
  // About how many data-parallel ranks will shard one copy of the state, once they are placed.
  using Span = config::ShardGroup::Span;
  const auto [span, size] = config.shard_group;
  const int width = config.steps<config::LocalSgd>() ? hosts.ranks() / grid.data : grid.tensor;
  const int group = span == Span::kRanks ? size : hosts.largest() / width;
  const int64_t owners = span == Span::kJob ? grid.data : std::clamp(group, 1, grid.data);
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
    if (blueprint.table.tensors[i].element_size() > spec.element_bytes)
      request.activation_share = 0.5;
  }
  if (config.activations != config::Activations::kKeep) request.kept_share = kRecomputedShare;
  return request;
}

std::vector<ParameterPlacement> placements_of(const StagePlan& plan,
                                              const std::vector<Split>& splits,
                                              int pipeline_ranks) {
  std::vector<ParameterPlacement> placements(splits.size());
  for (size_t parameter = 0; parameter < placements.size(); ++parameter) {
    std::set<int> holders;
    for (const int stage : plan.users[parameter]) holders.insert(stage % pipeline_ranks);
    placements[parameter] = {{holders.begin(), holders.end()}, splits[parameter]};
  }
  return placements;
}

Arranged arrange(const Communicator& world, const ModelSpec& model, const Blueprint& blueprint) {
  if (blueprint.config.pipeline.ranks == 1 && blueprint.config.tensor == 1) {
    return decide(model, blueprint, world.hosts());
  }
  std::string decision;
  std::string problem;
  std::exception_ptr thrown;
  try {
    if (world.rank() == 0) decision = encode(decide(model, blueprint, world.hosts()));
  } catch (const c10::Error& error) {
    problem = error.what_without_backtrace();
    thrown = std::current_exception();
  } catch (const std::exception& error) {
    problem = error.what();
    thrown = std::current_exception();
  }
  const std::vector<std::string> decided =
      world.all_gather_object(kPrepare, std::vector{decision, problem}).front();
  if (thrown) std::rethrow_exception(thrown);
  if (!decided.back().empty()) fail<OptionError>(decided.back());
  return decode<Arranged>(decided.front());
}

}  // namespace aliquot
