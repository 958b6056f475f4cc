#include "tensor/late_weight_gradient.h"

#include "internals/keys.h"
#include "internals/nodes.h"
#include "tensor/tp_group.h"

namespace aliquot {
namespace {

at::Tensor as_matrix(const at::Tensor& rows) {
  return rows.flatten(0, -2);
}

struct SavingNode : Node {
  using Node::Node;
  void release_variables() override { saved.reset_data(); }

  torch::autograd::SavedVariable saved;
};

/// It has saved the input.
struct LinearWeightBackward final : SavingNode {
  using SavingNode::SavingNode;

  std::string name() const override { return "LinearWeightBackward"; }
  TensorList apply(TensorList&& given) override {
    if (!given[0].defined()) return {at::Tensor()};
    return {as_matrix(given[0]).t().mm(as_matrix(saved.unpack()))};
  }
};

/// It has saved the weight. Its edges lead to the input, to LinearWeightBackward and to the bias.
struct ColumnParallelLinearBackward final : SavingNode {
  using SavingNode::SavingNode;

  std::string name() const override { return "ColumnParallelLinearBackward"; }
  TensorList apply(TensorList&& given) override {
    TensorList gradients(3);
    const at::Tensor& gradient = given[0];
    if (!gradient.defined()) return gradients;
    if (task_should_compute_output(0)) {
      gradients[0] = as_matrix(gradient)
                         .mm(saved.unpack())
                         .unflatten(0, gradient.sizes().slice(0, gradient.dim() - 1));
    }
    if (task_should_compute_output(1)) gradients[1] = gradient;
    if (task_should_compute_output(2)) gradients[2] = as_matrix(gradient).sum(0);
    return gradients;
  }
};

}  // namespace

at::Tensor with_late_weight_gradient(const at::Tensor& result, const at::Tensor& input,
                                     const at::Tensor& weight, const at::Tensor& bias,
                                     uint64_t sequence_number) {
  using torch::autograd::edge_list;
  auto late =
      std::make_unique<LinearWeightBackward>(sequence_number, edge_list{gradient_edge(weight)});
  late->saved = {input, /*is_output=*/false};
  late->add_input_metadata(result);
  auto node = std::make_unique<ColumnParallelLinearBackward>(
      edge_list{gradient_edge(input), Edge(NodePtr(std::move(late)), 0),
                bias.defined() ? gradient_edge(bias) : Edge()});
  node->saved = {weight, /*is_output=*/false};
  // The result may be a view, whose history would be its base's.
  at::Tensor alias = new_alias(result);
  give_history(alias, NodePtr(std::move(node)));
  return alias;
}

}  // namespace aliquot
