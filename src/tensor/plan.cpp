#include "tensor/plan.h"

#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "base/patterns.h"
#include "base/transformed.h"
#include "internals/tensors.h"
#include "tensor/styles.h"

namespace aliquot {
namespace {

/// A sharding, or why there can be none.
struct SplitAttempt {
  Split split = {};
  std::string obstacle = {};
};

SplitAttempt deal_out(int dim, int64_t length, const Style& style, int ranks) {
  const int64_t shares = std::accumulate(style.parts.begin(), style.parts.end(), int64_t{0});
  Split split{dim};
  for (const int64_t share : style.parts) {
    const int64_t part = length * share / shares;
    const int64_t blocks = style.heads > 0 ? style.heads : part;
    if (length * share % shares != 0)
      return {{}, concat("its ", length, " features do not divide into those parts")};
    const char* noun = style.heads > 0 ? " heads" : " features";
    if (blocks < ranks) return {{}, concat("it has ", blocks, noun, ", fewer than tensor=", ranks)};
    if (part % blocks != 0)
      return {{}, concat(part, " features do not divide into ", blocks, " heads")};
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t count = blocks / ranks + (rank < blocks % ranks ? 1 : 0);
      split.runs.push_back({count * (part / blocks), rank});
    }
  }
  return {split};
}

using TensorsByName = std::unordered_map<std::string, at::Tensor>;

/// Applies `style` to the parameter `name`. `layer` is null if nothing is known of its module.
SplitAttempt attempt(const TensorsByName& tensors, const std::string& name, const Style& style,
                     const TensorHints::Layer* layer, int ranks) {
  if (style.axis == Style::Along::kWhole || ranks == 1) return {};
  const at::Tensor& tensor = tensors.at(name);
  const bool of_inputs = style.axis == Style::Along::kRow ||
                         (style.axis == Style::Along::kVocabulary && layer && layer->embedding);
  if (tensor.dim() == 2) {
    const bool transposed = style.transposed || (layer != nullptr && layer->transposed);
    const int dim = of_inputs == transposed ? 0 : 1;
    return deal_out(dim, tensor.size(dim), style, ranks);
  }
  // As "in_proj_bias" goes with "in_proj_weight".
  const std::string stem = name.substr(0, name.rfind(name.ends_with("_bias") ? '_' : '.') + 1);
  const auto weight = tensors.find(stem + "weight");
  if (tensor.dim() != 1 || weight == tensors.end() || weight->second.dim() != 2) {
    const char* why = ", and only a matrix and its bias can be split";
    return {{}, concat("its shape is ", tensor.sizes(), why)};
  }
  return of_inputs ? SplitAttempt{} : deal_out(0, tensor.size(0), style, ranks);
}

}  // namespace

std::vector<Split> plan_splits(const NamedTensors& parameters, int ranks,
                               const std::vector<std::pair<std::string, std::string>>& plan,
                               const TensorHints& hints) {
  const auto names = transformed(parameters, &NamedTensor::name);
  const std::vector<Style> styles = transformed(plan, [&](const auto& entry) {
    Style style = parse_style(entry.first, entry.second);
    require_matches("tensor_plan", {entry.first}, names);
    return style;
  });
  TensorsByName tensors;
  for (const auto& [name, tensor] : parameters) tensors[name] = tensor;
  std::unordered_map<std::string, const TensorHints::Layer*> layers;
  for (const auto& layer : hints.layers)
    layers[layer.name.empty() ? "" : layer.name + '.'] = &layer;

  // What `plan` says under any name of a tied parameter wins over the known styles.
  std::unordered_map<TensorId, std::pair<std::string, Split>> given;
  std::unordered_map<TensorId, Split> known;
  for (const std::string& name : names) {
    const TensorId id = tensor_id(tensors.at(name));
    const std::string prefix = name.substr(0, name.rfind('.') + 1);
    const TensorHints::Layer* layer = layers[prefix];
    const auto entry =
        std::ranges::find_if(plan, [&](const auto& each) { return lies_under(name, each.first); });
    if (entry != plan.end()) {
      const SplitAttempt made = attempt(tensors, name, styles[entry - plan.begin()], layer, ranks);
      if (!made.obstacle.empty()) {
        fail<OptionError>("tensor_plan[\"", entry->first, "\"]=\"", entry->second,
                          "\" cannot split '", name, "': ", made.obstacle,
                          "; change the style, or name it first with \"whole\"");
      }
      const auto& [first, split] = given.try_emplace(id, name, made.split).first->second;
      if (split != made.split) {
        fail<OptionError>("tensor_plan splits '", first, "' and '", name,
                          "' in different ways, but they are tied; give them one style, or name "
                          "only one of them");
      }
    } else if (layer != nullptr && (name == prefix + "weight" || name == prefix + "bias")) {
      const std::optional<Style> style = known_style(*layer, hints, ranks);
      if (!style) continue;
      const Split split = attempt(tensors, name, *style, layer, ranks).split;
      if (known.try_emplace(id, split).first->second != split) known[id] = {};
    }
  }
  for (const auto& [id, choice] : given) known[id] = choice.second;
  auto splits = transformed(parameters, [&](auto& each) { return known[tensor_id(each.tensor)]; });
  if (ranks > 1 && std::ranges::all_of(splits, &Split::is_whole)) {
    fail<OptionError>("tensor=", ranks,
                      " would split nothing, as no plan covers this model's layers; name them, "
                      R"(like tensor_plan={"*.fc1": "column", "*.fc2": "row"})");
  }
  return splits;
}

}  // namespace aliquot
