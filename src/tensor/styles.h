// How a layer is cut: as a user writes it, and for the layers of well-known models.
#pragma once

#include <optional>

#include "tensor/plan.h"

namespace aliquot {

struct Style {
  enum class Axis : uint8_t { kWhole, kColumn, kRow, kVocabulary };

  Axis axis = Axis::kWhole;
  /// The proportions of the layers that are fused in it, each of which is cut by itself.
  std::vector<int64_t> parts = {1};
  /// How many blocks each part has that must stay in one piece; 0 if it can be cut anywhere.
  int64_t heads = 0;
  bool transposed = false;
};

/// `text` is like "column parts=4:1:1 heads=2". Throws OptionError, which names `pattern`.
Style parse_style(const std::string& pattern, const std::string& text);

/// From the model's own plan, or else from the tables. Nothing if neither has the layer.
std::optional<Style> known_style(const TensorHints::Layer& layer, const TensorHints& hints,
                                 int ranks);

}  // namespace aliquot
