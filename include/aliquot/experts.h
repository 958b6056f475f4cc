// A layer of experts whose tokens travel under `Options::experts`. In a model that is prepared
// without it, or not at all, these compute the same on this rank.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <vector>

namespace aliquot {

/// `tokens` is [T, width]. `experts` and `weights` are [T, K]: each token's experts, by number, and
/// the factors for their results.
struct Routing {
  torch::Tensor tokens;
  torch::Tensor experts;
  torch::Tensor weights;
};

/// Gives each token's weighted sum, for experts that are the slices of `parameters` along their
/// first dimension. `expert` is given one expert's slices and tokens, and keeps the tokens' shape.
torch::Tensor run_experts(
    const std::vector<torch::Tensor>& parameters, const Routing& routing,
    const std::function<torch::Tensor(const std::vector<torch::Tensor>& slices,
                                      const torch::Tensor& tokens)>& expert);

/// The same for experts that are the children of `list`. `expert` runs the child of that number.
torch::Tensor run_experts(
    const torch::nn::Module& list, const Routing& routing,
    const std::function<torch::Tensor(int64_t number, const torch::Tensor& tokens)>& expert);

}  // namespace aliquot
