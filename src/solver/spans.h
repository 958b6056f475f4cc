// What a run of layers would compute, hold and send if it were a stage.
#pragma once

#include "solver/partition.h"

namespace aliquot {

struct LayerSpan {
  double seconds = 0;
  int64_t saved_bytes = 0;
  int64_t state_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t received_bytes = 0;
  /// Alone of these, it may shrink as the span grows.
  int64_t sent_bytes = 0;
};

/// A table of all spans would take tens of megabytes, so it makes one row at a time.
class LayerSpans {
 public:
  /// `chain` must outlive it.
  explicit LayerSpans(const LayerChain& chain);

  /// Indexed by the end of the span, which is after `first`. Good until the next call.
  const std::vector<LayerSpan>& from(int first);

 private:
  /// Of a parameter or a tensor, by a layer.
  struct Use {
    int index = 0;
    /// The latest layer that had it before, or -1.
    int previous = -1;
  };

  struct Uses {
    std::vector<Use> parameters;
    std::vector<Use> tensors;
    /// Of the tensors that it makes for later layers.
    int64_t made_bytes = 0;
  };

  const LayerChain& chain_;
  /// By layer.
  std::vector<Uses> uses_;
  std::vector<LayerSpan> row_;
};

}  // namespace aliquot
