#include "pipeline/cutting.h"

#include <iomanip>
#include <set>

#include "base/error.h"

namespace aliquot {
namespace {

/// A typical count, by which to spread the cost of a tied parameter's one gradient exchange a step.
constexpr int64_t kMicroBatchesAStep = 8;

/// A candidate cut, between two operators that use weights.
struct Gap {
  /// The last operator before the cut that uses a weight, and the first operator after the cut.
  int anchor = 0;
  int begin = 0;
};

/// The graph's, less those from the first use of each `uncut` set to its last.
std::vector<bool> allowed_beginnings(const OperatorGraph& graph,
                                     const std::vector<std::vector<int>>& uncut) {
  std::vector<bool> allowed = graph.may_begin;
  std::map<int, size_t> set_of;
  for (size_t set = 0; set < uncut.size(); ++set) {
    for (const int parameter : uncut[set]) set_of[parameter] = set;
  }
  std::map<size_t, int> last_use;
  for (int op = 0; op < std::ssize(graph.operators); ++op) {
    for (const int parameter : graph.operators[op].parameters) {
      if (!set_of.contains(parameter)) continue;
      int& last = last_use.try_emplace(set_of.at(parameter), op).first->second;
      std::fill(allowed.begin() + std::exchange(last, op) + 1, allowed.begin() + op + 1, false);
    }
  }
  return allowed;
}

/// Such a set is one operator when the model runs, so no stage can end by counting from it.
void keep_uncut(StagePlan& plan, const std::vector<int>& parameters) {
  const auto used =
      std::ranges::find_if(parameters, [&](int each) { return !plan.users[each].empty(); });
  for (const int parameter : parameters) {
    if (used != parameters.end() && plan.users[parameter].empty())
      plan.users[parameter] = plan.users[*used];
    for (StagePlan::End& end : plan.ends) {
      if (end.parameter == parameter) end = {.gathers = true};
    }
  }
}

/// Between each two uses of weights, the allowed cut that sends the fewest bytes.
std::vector<Gap> find_gaps(const OperatorGraph& graph, const std::vector<std::vector<int>>& uncut) {
  const std::vector<bool> may_begin = allowed_beginnings(graph, uncut);
  const auto count = static_cast<int>(graph.operators.size());
  const auto crossing = bytes_across_cuts(graph, count, std::vector(graph.values.size(), true));
  std::vector<Gap> gaps;
  Gap best{-1, -1};
  for (int op = 0; op < count; ++op) {
    if (may_begin[op] && (best.begin < 0 || crossing[op] < crossing[best.begin])) best.begin = op;
    if (graph.operators[op].parameters.empty()) continue;
    if (best.anchor >= 0 && best.begin >= 0) gaps.push_back(best);
    best = {op, -1};
  }
  return gaps;
}

/// How many of `gaps` begin at or before `op`.
int gaps_before(const std::vector<Gap>& gaps, int op) {
  return static_cast<int>(std::ranges::upper_bound(gaps, op, {}, &Gap::begin) - gaps.begin());
}

/// For each parameter and value: the parts between some gaps that use, make or read it, in order.
struct PartsUsing {
  PartsUsing(const OperatorGraph& graph, const std::vector<Gap>& gaps, size_t parameter_count)
      : parameters(parameter_count), values(graph.values.size()) {
    for (int op = 0; op < std::ssize(graph.operators); ++op) {
      const auto add = [part = gaps_before(gaps, op)](std::vector<int>& parts) {
        if (parts.empty() || parts.back() != part) parts.push_back(part);
      };
      for (const int parameter : graph.operators[op].parameters) add(parameters[parameter]);
      // Every stage has the values that no staged operator made.
      for (const int value : graph.operators[op].reads) {
        if (graph.values[value].maker >= 0 && graph.values[value].maker < op) add(values[value]);
      }
      for (const int value : graph.operators[op].makes) add(values[value]);
    }
  }

  std::vector<std::vector<int>> parameters;
  std::vector<std::vector<int>> values;
};

LayerChain make_chain(const OperatorGraph& graph, const std::vector<Gap>& gaps,
                      const CuttingRequest& request) {
  const auto scaled = [](int64_t bytes, double share) {
    return static_cast<int64_t>(static_cast<double>(bytes) * share);
  };
  LayerChain chain{std::vector<LayerChain::Layer>(gaps.size() + 1), request.parameters, {}};
  std::set<int> saved;
  for (int op = 0; op < std::ssize(graph.operators); ++op) {
    int64_t saved_bytes = 0;
    for (const int value : graph.operators[op].saves)
      saved_bytes += saved.insert(value).second ? graph.values[value].bytes : 0;
    LayerChain::Layer& layer = chain.layers[gaps_before(gaps, op)];
    layer.seconds += graph.operators[op].seconds;
    layer.saved_bytes += scaled(saved_bytes, request.activation_share * request.kept_share);
  }
  const auto add = [&](int64_t bytes, const std::vector<int>& layers) {
    if (layers.size() < 2) return;
    chain.tensors.push_back({bytes, layers.front(), {layers.begin() + 1, layers.end()}});
  };
  const PartsUsing layers(graph, gaps, request.parameters.size());
  for (size_t value = 0; value < graph.values.size(); ++value)
    add(scaled(graph.values[value].bytes, request.activation_share), layers.values[value]);
  for (int parameter = 0; parameter < std::ssize(request.parameters); ++parameter) {
    const std::vector<int>& users = layers.parameters[parameter];
    for (const int layer : users) chain.layers[layer].parameters.push_back(parameter);
    add(request.parameters[parameter].gradient_bytes / kMicroBatchesAStep, users);
  }
  return chain;
}

std::vector<int> locate(const OperatorGraph& graph, const std::vector<Gap>& gaps,
                        const std::vector<NamedCut>& named) {
  std::vector<int> cuts;
  for (const NamedCut& cut : named) {
    int first = -1;
    int last_tied = -1;
    for (int op = 0; op < std::ssize(graph.operators); ++op) {
      for (const int parameter : graph.operators[op].parameters) {
        if (first < 0 && std::ranges::count(cut.parameters, parameter) > 0) first = op;
        if (std::ranges::count(cut.tied, parameter) > 0) last_tied = op;
      }
    }
    const auto refuse = [&](const char* why) {
      fail<OptionError>("cuts names \"", cut.name, "\", ", why);
    };
    const int op = first >= 0 ? first : last_tied;
    if (op < 0) refuse("whose parameters the example does not use");
    const int layer = gaps_before(gaps, op);
    if (layer <= (cuts.empty() ? 0 : cuts.back())) {
      refuse(
          "which leaves the stage before it with no weights; name the first module of each stage "
          "but the first, in the order in which they run");
    }
    for (int between = gaps[layer - 1].begin; between < op; ++between) {
      if (graph.operators[between].parameters.empty()) continue;
      refuse(
          "which lies inside a checkpointed function or a layer of experts, or between two uses of "
          "a buffer");
    }
    cuts.push_back(layer);
  }
  return cuts;
}

StagePlan::End end_at(const OperatorGraph& graph, int stage_begin, Gap gap) {
  StagePlan::End end{.parameter = graph.operators[gap.anchor].first_parameter(), .gathers = false};
  for (int op = stage_begin; op < gap.begin; ++op) {
    end.use += std::ranges::count(graph.operators[op].parameters, end.parameter) > 0 ? 1 : 0;
    end.after += op > gap.anchor && graph.counted[op] ? 1 : 0;
  }
  return end;
}

/// Puts parameters that the example did not use on their neighbours' stages, where another batch is
/// likeliest to use them.
void place_unused(std::vector<std::vector<int>>& users) {
  const auto is_used = [](const std::vector<int>& stages) { return !stages.empty(); };
  for (auto first = users.begin(); first != users.end();) {
    const auto last = std::find_if(first, users.end(), is_used);
    std::set<int> stages;
    if (first != users.begin()) stages.insert(std::prev(first)->front());
    if (last != users.end()) stages.insert(last->front());
    std::fill(first, last, std::vector<int>(stages.begin(), stages.end()));
    first = std::find_if_not(last, users.end(), is_used);
  }
}

std::string describe_stages(const OperatorGraph& graph, const std::vector<Gap>& chosen,
                            const Partition& found, const CuttingRequest& request) {
  const double slowest = std::ranges::max(found.seconds);
  std::string text = concat("pipeline=", request.partition.pipeline_ranks, ":");
  for (size_t stage = 0; stage <= chosen.size(); ++stage) {
    auto op = graph.operators.begin() + (stage == 0 ? 0 : chosen[stage - 1].begin);
    while (op->parameters.empty()) ++op;
    const std::string& name = request.names[op->parameters.front()];
    const int replicas = found.replicas[stage % found.replicas.size()];
    text += concat("\n  stage ", stage, " begins at ", name.substr(0, name.rfind('.')),
                   replicas > 1 ? concat(", on ", replicas, " replicas") : "", ": ", std::fixed,
                   std::setprecision(0), 100 * found.seconds[stage] / slowest,
                   "% of the slowest's time");
  }
  return text;
}

}  // namespace

Cutting choose_cuts(const OperatorGraph& graph, const CuttingRequest& request) {
  const std::vector<Gap> gaps = find_gaps(graph, request.uncut);
  PartitionRequest wanted = request.partition;
  const int stages = wanted.pipeline_ranks * wanted.chunks;
  if (std::ssize(gaps) + 1 < stages) {
    fail<OptionError>("pipeline=", wanted.pipeline_ranks, wanted.chunks > 1 ? ", interleaved," : "",
                      " needs ", stages, " stages, but the example can be cut into at most ",
                      gaps.size() + 1,
                      ": each stage needs weights, and no cut may lie inside a checkpointed "
                      "function or between two uses of a buffer that is written");
  }
  wanted.cuts = locate(graph, gaps, request.named);
  const Partition found = partition(make_chain(graph, gaps, request), wanted);

  StagePlan plan;
  std::vector<Gap> chosen;
  for (const int cut : found.cuts) {
    plan.ends.push_back(end_at(graph, chosen.empty() ? 0 : chosen.back().begin, gaps[cut - 1]));
    chosen.push_back(gaps[cut - 1]);
  }
  const PartsUsing users(graph, chosen, request.parameters.size());
  plan.users = users.parameters;
  for (const std::vector<int>& parameters : request.uncut) keep_uncut(plan, parameters);
  place_unused(plan.users);
  plan.gradient_bytes.resize(plan.stages());
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    const int64_t readers = std::ssize(users.values[value]) - 1;
    if (readers < 1) continue;
    const int maker = users.values[value].front();
    plan.gradient_bytes[maker] += readers * graph.values[value].bytes;
    if (graph.sharded.contains(value)) plan.ends[maker].gathers = true;
  }
  plan.explanation = describe_stages(graph, chosen, found, request);
  return {std::move(plan), found.replicas};
}

}  // namespace aliquot
