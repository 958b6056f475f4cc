#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// Gather on use. Around each call it unshards the prepared weights among the operands, which it
/// finds by the tags on their storages, and points those that are written to write buffers. It also
/// notices `grad.zero_()`. Module hooks would miss tied heads, fused losses and
/// `generate()`, and C++ modules have none.
class ParameterLayer final : public Layer {
 public:
  ParameterLayer() : Layer(Place::kParameters, Interest::kWritesAndDescriptors) {}

  void run(Call& call, const Next& next) override;
};

}  // namespace aliquot
