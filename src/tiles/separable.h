// Linear maps that work on one dimension at a time, as interpolation, average pooling and padding
// by reflection do. The gradient of one is its transpose.
#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// An input's share in an output.
struct Tap {
  int64_t input = 0;
  double weight = 1;
};
using Taps = c10::SmallVector<Tap, 4>;

/// The map along one dimension.
struct Axis {
  int64_t dim = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  /// The taps of each output in a range.
  std::function<std::vector<Taps>(Range)> table = nullptr;
  /// The inputs that some outputs read, and the outputs that read some inputs. Either may give
  /// more.
  std::function<Range(Range)> inputs_of = nullptr;
  std::function<Range(Range)> outputs_of = nullptr;
};

/// An axis from the taps of each output. Unless the caller replaces `inputs_of` and `outputs_of`,
/// there must be at least one, they must be in order, and they must not move back as it moves on.
Axis axis_of(int64_t dim, int64_t inputs, int64_t outputs,
             const std::function<Taps(int64_t)>& taps);
Axis transpose_of(const Axis& axis);

NodePtr resample(NodePtr node, std::vector<Axis> axes);

}  // namespace aliquot::tiles
