#include "tensor/styles.h"

#include <fnmatch.h>

#include <array>
#include <charconv>

#include "base/error.h"

namespace aliquot {
namespace {

using Axis = Style::Axis;

enum class Duty : uint8_t {
  kQuery,
  kKeyOrValue,
  kKeyAndValue,
  kQueryKeyValue,
  kAttentionOutput,
  kUp,
  kGateAndUp,
  kDown,
};

/// A layer's role, by the end of its name. The first match counts.
constexpr auto kDuties = std::to_array<std::pair<const char*, Duty>>({
    // GPT-2
    {"crossattention.q_attn", Duty::kQuery},
    {"crossattention.c_attn", Duty::kKeyAndValue},
    {"crossattention.c_proj", Duty::kAttentionOutput},
    {"attn.c_attn", Duty::kQueryKeyValue},
    {"attn.c_proj", Duty::kAttentionOutput},
    {"mlp.c_fc", Duty::kUp},
    {"mlp.c_proj", Duty::kDown},
    // Llama and its like
    {"q_proj", Duty::kQuery},
    {"k_proj", Duty::kKeyOrValue},
    {"v_proj", Duty::kKeyOrValue},
    {"qkv_proj", Duty::kQueryKeyValue},
    {"o_proj", Duty::kAttentionOutput},
    {"self_attn.out_proj", Duty::kAttentionOutput},
    {"encoder_attn.out_proj", Duty::kAttentionOutput},
    {"gate_proj", Duty::kUp},
    {"up_proj", Duty::kUp},
    {"gate_up_proj", Duty::kGateAndUp},
    {"down_proj", Duty::kDown},
    // BERT
    {"self.query", Duty::kQuery},
    {"self.key", Duty::kKeyOrValue},
    {"self.value", Duty::kKeyOrValue},
    {"attention.output.dense", Duty::kAttentionOutput},
    {"crossattention.output.dense", Duty::kAttentionOutput},
    {"intermediate.dense", Duty::kUp},
    {"output.dense", Duty::kDown},
    // ViT
    {"attention.query", Duty::kQuery},
    {"attention.key", Duty::kKeyOrValue},
    {"attention.value", Duty::kKeyOrValue},
    // T5
    {"SelfAttention.q", Duty::kQuery},
    {"SelfAttention.k", Duty::kKeyOrValue},
    {"SelfAttention.v", Duty::kKeyOrValue},
    {"SelfAttention.o", Duty::kAttentionOutput},
    {"EncDecAttention.q", Duty::kQuery},
    {"EncDecAttention.k", Duty::kKeyOrValue},
    {"EncDecAttention.v", Duty::kKeyOrValue},
    {"EncDecAttention.o", Duty::kAttentionOutput},
    {"DenseReluDense.wi", Duty::kUp},
    {"DenseReluDense.wi_0", Duty::kUp},
    {"DenseReluDense.wi_1", Duty::kUp},
    {"DenseReluDense.wo", Duty::kDown},
    // The MLPs of Bloom and Falcon
    {"dense_h_to_4h", Duty::kUp},
    {"dense_4h_to_h", Duty::kDown},
});

constexpr auto kTransformersStyles = std::to_array<std::pair<const char*, Axis>>({
    {"colwise", Axis::kColumn},
    {"colwise_rep", Axis::kColumn},
    {"colwise_gather_output", Axis::kColumn},
    {"rowwise", Axis::kRow},
    {"rowwise_rep", Axis::kRow},
    {"rowwise_split_input", Axis::kRow},
    {"embedding_rowwise", Axis::kVocabulary},
});

std::optional<Duty> duty_of(const std::string& name) {
  for (const auto& [ending, duty] : kDuties) {
    if (name == ending || name.ends_with(concat('.', ending))) return duty;
  }
  return std::nullopt;
}

/// Heads are sharded by key/value group, so that a query is with its keys. If there are too few
/// groups, keys and values are replicated, and the queries are sharded head by head.
Style style_for(Duty duty, const TensorHints::Layer& layer, int ranks) {
  const int64_t groups = layer.key_value_heads > 0 ? layer.key_value_heads : layer.heads;
  const int64_t queries = groups >= ranks ? groups : layer.heads;
  const auto by_heads = [](Axis axis, std::vector<int64_t> parts, int64_t heads) {
    return heads > 0 ? Style{axis, std::move(parts), heads} : Style{};
  };
  switch (duty) {
    case Duty::kQuery:
      return by_heads(Axis::kColumn, {1}, queries);
    case Duty::kKeyOrValue:
      return by_heads(Axis::kColumn, {1}, groups);
    case Duty::kKeyAndValue:
      return by_heads(Axis::kColumn, {1, 1}, groups);
    case Duty::kQueryKeyValue:
      return by_heads(Axis::kColumn, {layer.heads, groups, groups}, groups);
    case Duty::kAttentionOutput:
      return by_heads(Axis::kRow, {1}, queries);
    case Duty::kUp:
      return {Axis::kColumn};
    case Duty::kGateAndUp:
      return {Axis::kColumn, {1, 1}};
    case Duty::kDown:
      return {Axis::kRow};
  }
  return {};
}

std::optional<Axis> own_axis(const std::string& name, const TensorHints& hints) {
  for (const auto& [pattern, word] : hints.own_plan) {
    if (::fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
    for (const auto& [known, axis] : kTransformersStyles) {
      if (word == known) return axis;
    }
    return Axis::kWhole;
  }
  return std::nullopt;
}

/// Numbers above 0 between colons. None if `text` is anything else.
std::vector<int64_t> parse_counts(const std::string& text) {
  constexpr int kLargest = 1 << 20;
  std::vector<int64_t> counts;
  std::istringstream items(text + ':');
  for (std::string item; std::getline(items, item, ':');) {
    int count = 0;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, count).ptr != end || count < 1 || count > kLargest) {
      return {};
    }
    counts.push_back(count);
  }
  return counts;
}

}  // namespace

Style parse_style(const std::string& pattern, const std::string& text) {
  const std::vector<std::string> axes{"whole", "column", "row", "vocabulary"};
  const std::string option = concat("tensor_plan[\"", pattern, "\"]");
  std::istringstream words(text);
  std::string word;
  words >> word;
  for (const auto& [theirs, axis] : kTransformersStyles) {
    if (word != theirs) continue;
    fail<OptionError>(option, "=\"", word, "\" is Transformers' name; use \"",
                      axes.at(static_cast<size_t>(axis)), '"');
  }
  check_choice(option, word, axes);
  Style style{static_cast<Axis>(std::ranges::find(axes, word) - axes.begin())};
  while (words >> word) {
    const std::vector<int64_t> counts = parse_counts(word.substr(word.find('=') + 1));
    if (word == "transposed") {
      style.transposed = true;
    } else if (word.starts_with("heads=") && counts.size() == 1) {
      style.heads = counts.front();
    } else if (word.starts_with("parts=") && !counts.empty()) {
      style.parts = counts.size() == 1 ? std::vector<int64_t>(counts.front(), 1) : counts;
    } else {
      fail<OptionError>(option, " has \"", word,
                        "\"; what may follow a style is like heads=8, parts=3, parts=4:1:1 or "
                        "transposed");
    }
  }
  return style;
}

std::optional<Style> known_style(const TensorHints::Layer& layer, const TensorHints& hints,
                                 int ranks) {
  if (layer.vocabulary) return Style{Axis::kVocabulary};
  // PEFT moves the layer that it adapts down by one name.
  constexpr std::string_view kAdapted = ".base_layer";
  const std::string name = layer.name.substr(
      0, layer.name.size() - (layer.name.ends_with(kAdapted) ? kAdapted.size() : 0));
  const std::optional<Axis> own = own_axis(name, hints);
  if (const std::optional<Duty> duty = layer.embedding ? std::nullopt : duty_of(name)) {
    const Style style = style_for(*duty, layer, ranks);
    if (!own || style.axis == *own) return style;
  }
  if (!own) return std::nullopt;
  const bool attends =
      name.find("attn") != std::string::npos || name.find("attention") != std::string::npos;
  return Style{*own, {1}, attends ? style_for(Duty::kQuery, layer, ranks).heads : 0};
}

}  // namespace aliquot
