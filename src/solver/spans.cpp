#include "solver/spans.h"

#include <utility>

namespace aliquot {

LayerSpans::LayerSpans(const LayerChain& chain)
    : chain_(chain), uses_(chain.layers.size()), row_(chain.layers.size() + 1) {
  std::vector<int> latest(chain.parameters.size(), -1);
  for (int layer = 0; layer < std::ssize(chain.layers); ++layer) {
    uses_[layer].parameters.reserve(chain.layers[layer].parameters.size());
    for (const int parameter : chain.layers[layer].parameters) {
      uses_[layer].parameters.push_back({parameter, std::exchange(latest.at(parameter), layer)});
    }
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

const std::vector<LayerSpan>& LayerSpans::from(int first) {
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
      if (tensor.maker >= first && tensor.readers.back() == layer) span.sent_bytes -= tensor.bytes;
    }
    row_[layer + 1] = span;
  }
  return row_;
}

}  // namespace aliquot
