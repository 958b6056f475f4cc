#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace aliquot {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

}  // namespace aliquot
