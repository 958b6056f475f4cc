#include "tensor/late_weight_gradient.h"

#include <torch/csrc/autograd/saved_variable.h>

#include "tensor/tp_group.h"

namespace aliquot {
namespace {

struct LinearWeightBackward final : Node {
  using Node::Node;

  std::string name() const override { return "LinearWeightBackward"; }
  void release_variables() override { input.reset_data(); }
  TensorList apply(TensorList&& gradients) override {
    if (!gradients[0].defined()) return {at::Tensor()};
    const auto rows = [](const at::Tensor& all) { return all.flatten(0, -2); };
    return {rows(gradients[0]).t().mm(rows(input.unpack()))};
  }

  torch::autograd::SavedVariable input;
};

}  // namespace

at::Tensor with_late_weight_gradient(const at::Tensor& result, const at::Tensor& input,
                                     const at::Tensor& weight, uint64_t sequence_number) {
  auto late = std::make_unique<LinearWeightBackward>(
      sequence_number, torch::autograd::edge_list{gradient_edge(weight)});
  late->input = torch::autograd::SavedVariable(input, /*is_output=*/false);
  late->add_input_metadata(result);
  at::Tensor alias = without_history(result);
  give_history(alias, make_node("ColumnParallelLinearBackward",
                                {gradient_edge(result), Edge(NodePtr(std::move(late)), 0)},
                                [](TensorList given) {
                                  return TensorList{given[0], given[0]};
                                }));
  return alias;
}

}  // namespace aliquot
