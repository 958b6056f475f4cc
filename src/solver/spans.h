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
  /// The only field that may shrink as the span grows.
  int64_t sent_bytes = 0;
};

/// A table of all spans would take tens of megabytes, so it makes one row at a time.
class LayerSpans {
 public:
  /// `chain` must outlive it.
  explicit LayerSpans(const LayerChain& chain);

  /// The spans that begin at `first`, indexed by their ends. Valid until the next call.
  const std::vector<LayerSpan>& from(int first);

 private:
  /// A layer's use of a parameter or a tensor.
  struct Use {
    int index = 0;
    /// The latest layer that had it before, or -1.
    int previous = -1;
  };

  struct Uses {
    std::vector<Use> parameters;
    std::vector<Use> tensors;
    /// The size of the tensors that the layer makes for later layers.
    int64_t made_bytes = 0;
  };

  const LayerChain& chain_;
  /// By layer.
  std::vector<Uses> uses_;
  std::vector<LayerSpan> row_;
};

}  // namespace aliquot
