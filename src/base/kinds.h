// The kinds of memory that the planner predicts and the ledger counts.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "aliquot/stats.h"
#include "base/sizes.h"

namespace aliquot {

enum class Kind : uint8_t { kWeights, kMaster, kGradients, kOptimizer, kBuffers, kActivations };

class Footprint {
 public:
  /// In the order of Kind.
  static constexpr std::array kNames{"weights",   "master",  "gradients",
                                     "optimizer", "buffers", "activations"};

  int64_t& operator[](Kind kind) { return bytes_.at(static_cast<size_t>(kind)); }
  int64_t operator[](Kind kind) const { return bytes_.at(static_cast<size_t>(kind)); }
  int64_t total() const { return std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0}); }

  BytesByKind by_name() const {
    BytesByKind named;
    for (size_t i = 0; i < bytes_.size(); ++i) named[kNames.at(i)] = bytes_.at(i);
    return named;
  }

 private:
  std::array<int64_t, kNames.size()> bytes_{};
};

/// Bytes an element that a master weight needs, beside its value in `format`, to be exact in fp32.
inline int64_t low_bits_bytes(Format format) {
  if (format == Format::kBf16) return 2;
  return format == Format::kF16 ? 4 : 0;
}

}  // namespace aliquot
