// What a run of layers would compute, hold and send if it were a stage.
#pragma once

#include <utility>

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
  explicit LayerSpans(const LayerChain& chain)
      : chain_(chain), uses_(chain.layers.size()), row_(chain.layers.size() + 1) {
    std::vector<int> latest(chain.parameters.size(), -1);
    for (int layer = 0; layer < std::ssize(chain.layers); ++layer) {
      for (const int parameter : chain.layers[layer].parameters)
        uses_[layer].parameters.push_back({parameter, std::exchange(latest.at(parameter), layer)});
    }
    for (int index = 0; index < std::ssize(chain.tensors); ++index) {
      const LayerChain::Tensor& tensor = chain.tensors[index];
      int previous = tensor.maker;
      for (const int reader : tensor.readers) {
        if (reader == previous) continue;
        uses_.at(reader).tensors.push_back({index, std::exchange(previous, reader)});
      }
      if (previous != tensor.maker) uses_.at(tensor.maker).made_bytes += tensor.bytes;
    }
  }

  /// The spans that begin at `first`, indexed by their ends. Valid until the next call.
  const std::vector<LayerSpan>& from(int first) {
    LayerSpan span;
    for (int layer = first; layer < std::ssize(uses_); ++layer) {
      span.seconds += chain_.layers[layer].seconds;
      span.saved_bytes += chain_.layers[layer].saved_bytes;
      span.sent_bytes += uses_[layer].made_bytes;
      for (const Use& use : uses_[layer].parameters) {
        if (use.previous >= first) continue;
        span.state_bytes += chain_.parameters[use.index].state_bytes;
        span.gradient_bytes += chain_.parameters[use.index].gradient_bytes;
      }
      for (const Use& use : uses_[layer].tensors) {
        const LayerChain::Tensor& tensor = chain_.tensors[use.index];
        if (use.previous < first) span.received_bytes += tensor.bytes;
        if (tensor.maker >= first && tensor.readers.back() == layer)
          span.sent_bytes -= tensor.bytes;
      }
      row_[layer + 1] = span;
    }
    return row_;
  }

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
