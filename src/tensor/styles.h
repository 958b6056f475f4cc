// How a layer is sharded: as a user writes it, and for the layers of well-known models.
#pragma once

#include <optional>

#include "tensor/plan.h"

namespace aliquot {

struct Style {
  enum class Along : uint8_t { kWhole, kColumn, kRow, kVocabulary };

  Along axis = Along::kWhole;
  /// The proportions of the projections fused in the layer, as in QKV. Each is sharded by itself.
  std::vector<int64_t> parts = {1};
  /// How many indivisible blocks each of `parts` has; 0 if it can be cut anywhere.
  int64_t heads = 0;
  bool transposed = false;
};

/// `text` is like "column parts=4:1:1 heads=2". Throws OptionError, which names `pattern`.
Style parse_style(const std::string& pattern, const std::string& text);

/// A layer's style from the model's own plan, or else by its name. Nothing if neither has it.
std::optional<Style> known_style(const TensorHints::Layer& layer, const TensorHints& hints,
                                 int ranks);

}  // namespace aliquot
