// What work and traffic cost, roughly. Only the ratios matter to the choice of cuts.
#pragma once

#include "pipeline/program_call.h"

namespace aliquot {

struct Speeds {
  double flops;
  double memory_bytes;
  double link_bytes;
  double seconds_a_call;
};

Speeds speeds_of(at::Device device);

/// Of the forward and backward pass of `call`, which used `weights` and gave `results`.
double estimate_seconds(const ProgramCall& call, const std::vector<at::Tensor>& weights,
                        Arguments results, const Speeds& speeds);

}  // namespace aliquot
