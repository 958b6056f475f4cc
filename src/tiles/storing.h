// When a tiled value is stored, rather than computed each time it is read. Runs and plans both
// decide by these.
#pragma once

namespace aliquot::tiles {

/// For a matmul or a convolution whose result is `growth` times its largest input.
inline bool stores_product(double growth, double flops_per_byte, bool may_use_tier, bool on_cpu) {
  // A result that is less than this many times its largest input is always stored, as it then lets
  // go of as much as it takes. Beyond the second bound it never is.
  constexpr double kLeastLazyGrowth = 2;
  constexpr double kMostStoredGrowth = 8;
  // What a device computes in the time that a byte takes to go to its tier and come back.
  // Constants, as measured speeds would make reruns differ.
  constexpr double kCpuFlopsPerTierByte = 32;
  constexpr double kAcceleratorFlopsPerTierByte = 16384;
  const bool tier_is_quicker =
      flops_per_byte >= (on_cpu ? kCpuFlopsPerTierByte : kAcceleratorFlopsPerTierByte);
  return growth < kLeastLazyGrowth ||
         (growth <= kMostStoredGrowth && may_use_tier && tier_is_quicker);
}

/// For the input of a product that is not stored, which takes `lazy_nodes` to compute.
inline bool stores_factor(int lazy_nodes, bool has_product) {
  constexpr int kMostLazyNodesInAnInput = 16;
  return has_product || lazy_nodes > kMostLazyNodesInAnInput;
}

/// For a lazy tensor that is about to be read, and whose computing reads `reads` times its size.
inline bool stores_operand(int lazy_nodes, double reads, bool was_read) {
  constexpr double kMostReadAgain = 2.5;
  constexpr double kMostRead = 6;
  constexpr int kMostLazyNodes = 64;
  return lazy_nodes > kMostLazyNodes || reads > (was_read ? kMostReadAgain : kMostRead);
}

}  // namespace aliquot::tiles
