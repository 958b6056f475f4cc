#include "tensor/plan.h"

#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "base/patterns.h"
#include "internals/tensors.h"
#include "tensor/styles.h"

namespace aliquot {
namespace {

/// The module's name with its dot, or nothing for the model itself.
std::string prefix_of(const std::string& name) {
  return name.substr(0, name.rfind('.') + 1);
}

/// A sharding, or why there can be none.
struct Attempt {
  Split split = {};
  std::string obstacle = {};
};

Attempt deal_out(int dim, int64_t length, const Style& style, int ranks) {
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

class SplitChooser {
 public:
  struct Choice {
    /// Where the names of a tied parameter disagree, the higher authority wins.
    enum class Authority : uint8_t { kNone, kKnown, kUser };

    Authority authority = Authority::kNone;
    Split split = {};
  };

  SplitChooser(const NamedTensors& parameters, int ranks,
               const std::vector<std::pair<std::string, std::string>>& plan,
               const TensorHints& hints)
      : ranks_(ranks), hints_(hints) {
    std::vector<std::string> names;
    names.reserve(parameters.size());
    for (const auto& [name, tensor] : parameters) tensors_[names.emplace_back(name)] = tensor;
    for (const TensorHints::Layer& layer : hints.layers) {
      layers_[layer.name.empty() ? "" : layer.name + '.'] = &layer;
    }
    entries_.reserve(plan.size());
    for (const auto& [pattern, text] : plan) {
      entries_.push_back({pattern, text, parse_style(pattern, text)});
      require_matches("tensor_plan", {pattern}, names);
    }
  }

  Choice choose(const std::string& name) const {
    const auto found = layers_.find(prefix_of(name));
    const TensorHints::Layer* layer = found == layers_.end() ? nullptr : found->second;
    for (const Entry& entry : entries_) {
      if (!lies_under(name, entry.pattern)) continue;
      const Attempt made = attempt(name, entry.style, layer);
      if (!made.obstacle.empty()) {
        fail<OptionError>("tensor_plan[\"", entry.pattern, "\"]=\"", entry.text,
                          "\" cannot split '", name, "': ", made.obstacle,
                          "; change the style, or name it first with \"whole\"");
      }
      return {Choice::Authority::kUser, made.split};
    }
    const auto style = layer != nullptr ? known_style(*layer, hints_, ranks_) : std::nullopt;
    if (!style || (name != found->first + "weight" && name != found->first + "bias")) return {};
    return {Choice::Authority::kKnown, attempt(name, *style, layer).split};
  }

 private:
  struct Entry {
    std::string pattern;
    std::string text;
    Style style;
  };

  Attempt attempt(const std::string& name, const Style& style,
                  const TensorHints::Layer* layer) const {
    if (style.axis == Style::Axis::kWhole || ranks_ == 1) return {};
    const at::Tensor& tensor = tensors_.at(name);
    const bool of_inputs = style.axis == Style::Axis::kRow ||
                           (style.axis == Style::Axis::kVocabulary && layer && layer->embedding);
    if (tensor.dim() == 2) {
      const bool transposed = style.transposed || (layer != nullptr && layer->transposed);
      const int dim = of_inputs == transposed ? 0 : 1;
      return deal_out(dim, tensor.size(dim), style, ranks_);
    }
    // As "in_proj_bias" goes with "in_proj_weight".
    const auto weight = tensors_.find(
        (name.ends_with("_bias") ? name.substr(0, name.rfind('_') + 1) : prefix_of(name)) +
        "weight");
    if (tensor.dim() != 1 || weight == tensors_.end() || weight->second.dim() != 2) {
      return {
          {},
          concat("its shape is ", tensor.sizes(), ", and only a matrix and its bias can be split")};
    }
    return of_inputs ? Attempt{} : deal_out(0, tensor.size(0), style, ranks_);
  }

  int ranks_;
  const TensorHints& hints_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, at::Tensor> tensors_;
  /// Keyed by `prefix_of` their parameters' names.
  std::unordered_map<std::string, const TensorHints::Layer*> layers_;
};

}  // namespace

std::vector<Split> plan_splits(const NamedTensors& parameters, int ranks,
                               const std::vector<std::pair<std::string, std::string>>& plan,
                               const TensorHints& hints) {
  using Choice = SplitChooser::Choice;
  const SplitChooser chooser(parameters, ranks, plan, hints);
  std::unordered_map<TensorId, std::pair<std::string, Choice>> chosen;
  for (const auto& [name, tensor] : parameters) {
    const Choice choice = chooser.choose(name);
    auto& [first, held] = chosen[tensor_id(tensor)];
    if (choice.authority > held.authority) {
      first = name;
      held = choice;
    } else if (choice.authority == held.authority && choice.split != held.split) {
      if (choice.authority == Choice::Authority::kUser) {
        fail<OptionError>("tensor_plan splits '", first, "' and '", name,
                          "' in different ways, but they are tied; give them one style, or name "
                          "only one of them");
      }
      held.split = {};
    }
  }
  std::vector<Split> splits;
  splits.reserve(parameters.size());
  for (const NamedTensor& each : parameters) {
    splits.push_back(chosen.at(tensor_id(each.tensor)).second.split);
  }
  if (ranks > 1 && std::ranges::all_of(splits, &Split::is_whole)) {
    fail<OptionError>("tensor=", ranks,
                      " would split nothing, as no plan covers this model's layers; name them, "
                      R"(like tensor_plan={"*.fc1": "column", "*.fc2": "row"})");
  }
  return splits;
}

}  // namespace aliquot
