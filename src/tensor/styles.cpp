#include "tensor/styles.h"

#include <fnmatch.h>

#include <charconv>
#include <map>

#include "base/error.h"

namespace aliquot {
namespace {

using Along = Style::Along;

const std::map<std::string, Along> kTransformersStyles{
    {"colwise", Along::kColumn},
    {"colwise_rep", Along::kColumn},
    {"colwise_gather_output", Along::kColumn},
    {"rowwise", Along::kRow},
    {"rowwise_rep", Along::kRow},
    {"rowwise_split_input", Along::kRow},
    {"embedding_rowwise", Along::kVocabulary},
};

/// The heads among which queries are sharded. They go by key/value group, so that a query is with
/// its keys. If there are too few groups, keys and values are replicated, and queries go by head.
int64_t query_blocks(const TensorHints::Layer& layer, int ranks) {
  return layer.key_value_heads >= ranks ? layer.key_value_heads : layer.heads;
}

/// The style for a name as in Llama, GPT-2, BERT, ViT, T5, Bloom or Falcon. The first match counts.
std::optional<Style> style_by_name(const std::string& name, const TensorHints::Layer& layer,
                                   int ranks) {
  const auto is = [&](std::initializer_list<std::string> endings) {
    return std::ranges::any_of(endings, [&](const std::string& ending) {
      return name == ending || name.ends_with('.' + ending);
    });
  };
  const auto by_heads = [](Along axis, std::vector<int64_t> parts, int64_t heads) {
    return heads > 0 ? Style{axis, std::move(parts), heads} : Style{};
  };
  const int64_t groups = layer.key_value_heads > 0 ? layer.key_value_heads : layer.heads;

  if (is({"q_proj", "crossattention.q_attn", "self.query", "attention.query", "SelfAttention.q",
          "EncDecAttention.q"})) {
    return by_heads(Along::kColumn, {1}, query_blocks(layer, ranks));
  }
  if (is({"k_proj", "self.key", "attention.key", "SelfAttention.k", "EncDecAttention.k"}) ||
      is({"v_proj", "self.value", "attention.value", "SelfAttention.v", "EncDecAttention.v"})) {
    return by_heads(Along::kColumn, {1}, groups);
  }
  if (is({"crossattention.c_attn"})) return by_heads(Along::kColumn, {1, 1}, groups);
  if (is({"qkv_proj", "attn.c_attn"}))
    return by_heads(Along::kColumn, {layer.heads, groups, groups}, groups);
  if (is({"o_proj", "self_attn.out_proj", "encoder_attn.out_proj", "attn.c_proj",
          "crossattention.c_proj", "attention.output.dense", "crossattention.output.dense",
          "SelfAttention.o", "EncDecAttention.o"})) {
    return by_heads(Along::kRow, {1}, query_blocks(layer, ranks));
  }

  if (is({"gate_proj", "up_proj", "mlp.c_fc", "intermediate.dense", "DenseReluDense.wi",
          "DenseReluDense.wi_0", "DenseReluDense.wi_1", "dense_h_to_4h"})) {
    return Style{Along::kColumn};
  }
  if (is({"gate_up_proj"})) return Style{Along::kColumn, {1, 1}};
  if (is({"down_proj", "mlp.c_proj", "output.dense", "DenseReluDense.wo", "dense_4h_to_h"}))
    return Style{Along::kRow};
  return std::nullopt;
}

std::optional<Along> own_axis(const std::string& name, const TensorHints& hints) {
  for (const auto& [pattern, word] : hints.own_plan) {
    if (::fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
    return kTransformersStyles.contains(word) ? kTransformersStyles.at(word) : Along::kWhole;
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
  if (kTransformersStyles.contains(word)) {
    fail<OptionError>(option, "=\"", word, "\" is Transformers' name; use \"",
                      axes.at(static_cast<size_t>(kTransformersStyles.at(word))), '"');
  }
  check_choice(option, word, axes);
  Style style{static_cast<Along>(std::ranges::find(axes, word) - axes.begin())};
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
  if (layer.vocabulary) return Style{Along::kVocabulary};
  // PEFT moves the layer that it adapts down by one name.
  constexpr std::string_view kAdapted = ".base_layer";
  const std::string name = layer.name.substr(
      0, layer.name.size() - (layer.name.ends_with(kAdapted) ? kAdapted.size() : 0));
  const std::optional<Along> own = own_axis(name, hints);
  std::optional<Style> named = layer.embedding ? std::nullopt : style_by_name(name, layer, ranks);
  if (!own || (named && named->axis == *own)) return named;
  const bool attends =
      name.find("attn") != std::string::npos || name.find("attention") != std::string::npos;
  return Style{*own, {1}, attends ? query_blocks(layer, ranks) : 0};
}

}  // namespace aliquot
