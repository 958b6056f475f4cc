#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace aliquot {

/// The settings of `prepare`; docs/reference.md describes each. All ranks must pass the same,
/// `timeout` aside.
struct Options {
  /// The ZeRO stage: 0, 1, 2 or 3.
  int stage = 3;
  /// "fp32", "bf16" or "fp16".
  std::string precision = "fp32";
  /// Modules or parameters, by name, that compute in fp32 whatever the precision.
  std::vector<std::string> keep_fp32 = {};
  /// The global norm that gradients are clipped to.
  std::optional<double> max_grad_norm = std::nullopt;
  /// "auto" (shared memory when all ranks are on one host's CPUs) or "c10d".
  std::string transport = "auto";
  /// Target size of the pieces that are gathered and reduced.
  std::optional<int64_t> unit_bytes = std::nullopt;
  /// Seconds to wait for another rank.
  double timeout = 1800;
};

}  // namespace aliquot
