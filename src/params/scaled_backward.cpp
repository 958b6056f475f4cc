#include "params/scaled_backward.h"

#include <ATen/TensorOperators.h>

#include "internals/tensors.h"
#include "params/sharded_params.h"
#include "precision/unscaled_hooks.h"

namespace aliquot {
namespace {

/// Takes the LossLayer's place in a scaled backward pass. A leaf that is made inside the pass, as
/// by a reentrant checkpoint, hands its gradient back to the pass, so that must stay scaled.
struct ScaledPass final : Layer {
  ScaledPass() : Layer(Place::kLossScale) {}

  void run(Call& call, const Next& next) override {
    next.ignore(call);
    const std::lock_guard lock(mutex);
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& tensor) {
      if (!tensor.requires_grad()) made.insert(tensor_id(tensor));
    });
  }

  std::vector<std::shared_ptr<ShardedParams>> models;
  std::mutex mutex;
  /// Tensors made inside the pass. An id is compared only with live tensors, and one from before
  /// the pass has another address.
  std::unordered_set<TensorId> made;
};

ScaledPass* scaled_pass() {
  return static_cast<ScaledPass*>(current_pass().at(Place::kLossScale));
}

/// The nodes under a pass's roots.
struct BackwardGraph {
  std::unordered_set<Node*> nodes;
  /// The trained fp16 models that the graph reaches.
  std::vector<std::shared_ptr<ShardedParams>> models = {};
  /// The accumulators of leaves that belong to no prepared model.
  std::vector<Node*> other_leaves = {};

  bool has_node(std::string_view name) const {
    return std::ranges::any_of(
        nodes, [&](Node* node) { return node->name().find(name) != std::string::npos; });
  }
};

BackwardGraph survey_graph(const torch::autograd::edge_list& roots) {
  BackwardGraph graph;
  for (const Edge& root : roots) {
    if (root.function) graph.nodes.merge(reachable_from(root.function.get()));
  }
  const auto all_params = ShardedParams::all();
  std::set<ShardedParams*> reached;
  for (Node* node : graph.nodes) {
    if (!is_accumulator(node)) continue;
    const auto owner = std::ranges::find_if(
        all_params, [&](const auto& each) { return each->gradients().owns(node); });
    if (owner == all_params.end()) {
      graph.other_leaves.push_back(node);
    } else {
      reached.insert(owner->get());
    }
  }
  // Reentrant checkpoints may hide all trained parameters, as with LoRA.
  const bool hidden = reached.empty() && graph.has_node("Checkpoint");
  for (const auto& params : all_params) {
    if (params->traits().loss_scaled && (hidden || reached.contains(params.get())))
      graph.models.push_back(params);
  }
  return graph;
}

/// For a pass inside `outer`: the leaves that do not hand their gradients back to `outer`. Empty if
/// `outer` has made no leaf by an operator, as the two kinds cannot then be told apart.
std::vector<Node*> lasting_leaves(ScaledPass& outer, std::vector<Node*> leaves) {
  const std::lock_guard lock(outer.mutex);
  const auto is_made = [&](Node* leaf) { return outer.made.contains(tensor_id(leaf_of(leaf))); };
  if (std::erase_if(leaves, is_made) == 0) leaves.clear();
  return leaves;
}

TensorList times(TensorList tensors, double factor) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = tensor * factor;
  }
  return tensors;
}

/// Runs the call from seeds that carry `scale`.
TensorList run_at_scale(const BackwardCall& call, const BackwardGraph& graph, double scale,
                        const TensorList& seeds, bool keep_graph) {
  const PassScope scope(scaled_pass_context(scale));
  if (call.accumulates) scaled_pass()->models = graph.models;
  std::vector<std::shared_ptr<void>> unscaling = unscale_hooks(graph.nodes, scale);
  // A pass inside this one that reaches the same leaf has a hook of its own.
  const auto unscale_leaf = [own = scaled_pass(), scale](const TensorList& gradients) {
    return scaled_pass() == own ? times(gradients, 1 / scale) : gradients;
  };
  for (Node* leaf : call.accumulates ? graph.other_leaves : std::vector<Node*>())
    unscaling.push_back(add_passing_hook(leaf, unscale_leaf));
  return call.run(seeds, keep_graph);
}

/// For `autograd.grad`. No step follows to notice an overflow, so one makes it run again unscaled.
TensorList return_gradients(const BackwardCall& call, const BackwardGraph& graph, double scale) {
  // A compiled graph may refuse to be kept. An overflow then shows in the result.
  const bool kept = call.keep_graph || !graph.has_node("CompiledFunctionBackward");
  std::mutex mutex;
  std::vector<Node*> ran;
  std::vector<std::shared_ptr<void>> noting;
  noting.reserve(graph.nodes.size());
  for (Node* node : graph.nodes) {
    noting.push_back(add_passing_hook(node, [&, node](const TensorList& gradients) {
      const std::lock_guard lock(mutex);
      ran.push_back(node);
      return gradients;
    }));
  }
  const TensorList results = run_at_scale(call, graph, scale, times(call.seeds, scale), kept);
  const auto overflowed = [](const at::Tensor& result) {
    return result.defined() &&
           !(result.is_sparse() ? result._values() : result).isfinite().all().item<bool>();
  };
  if (kept && std::ranges::any_of(results, overflowed))
    return call.run(call.seeds, call.keep_graph);
  for (Node* node : ran) {
    if (!call.keep_graph) node->release_variables();
  }
  return times(results, 1 / scale);
}

/// Whether `seed` is under vmap or torch.func, where results cannot be checked for overflow.
bool is_transformed(const at::Tensor& seed) {
  constexpr c10::DispatchKeySet kTransforms{c10::DispatchKey::Batched,
                                            c10::DispatchKey::FuncTorchBatched,
                                            c10::DispatchKey::FuncTorchGradWrapper};
  return seed.defined() && seed.key_set().has_any(kTransforms);
}

}  // namespace

TensorList run_scaled(const BackwardCall& call) {
  if (!is_installed(Place::kLossScale) || std::ranges::any_of(call.seeds, is_transformed))
    return call.run(call.seeds, call.keep_graph);
  BackwardGraph graph = survey_graph(call.roots);
  if (ScaledPass* outer = scaled_pass()) {
    if (in_backward()) graph.other_leaves = lasting_leaves(*outer, std::move(graph.other_leaves));
    // A pipeline stage's inputs hand their gradients to the stage before.
    if (!in_backward()) graph.other_leaves.clear();
    return run_at_scale(call, graph, current_pass().loss_scale, call.seeds, call.keep_graph);
  }
  if (graph.models.empty()) return call.run(call.seeds, call.keep_graph);
  double scale = INFINITY;
  for (const auto& model : graph.models) scale = std::min(scale, model->gradients().loss_scale());
  if (!call.accumulates) return return_gradients(call, graph, scale);
  return run_at_scale(call, graph, scale, times(call.seeds, scale), call.keep_graph);
}

LossLayer::LossLayer() : Layer(Place::kLossScale) {
  wrap_backward_passes(&run_scaled);
}

void LossLayer::run(Call& call, const Next& next) {
  if (call.info.role == Role::kSeed) watch_loss(call.arguments().front().toTensor());
  next.ignore(call);
}

void watch_loss(const at::Tensor& loss) {
  if (!is_installed(Place::kLossScale) || !loss.requires_grad() || !loss.grad_fn() ||
      loss.numel() != 1 || in_backward() || is_transformed(loss) ||
      loss.key_set().has(c10::DispatchKey::Python)) {
    return;
  }
  loss.grad_fn()->add_pre_hook(pre_hook([value = loss.tensor_data()](const TensorList& gradients) {
    if (const ScaledPass* pass = scaled_pass()) {
      for (const auto& model : pass->models) model->gradients().note_loss(value);
    }
    return gradients;
  }));
}

PassContext scaled_pass_context(double scale) {
  PassContext context = current_pass().with(std::make_shared<ScaledPass>());
  context.loss_scale = scale;
  return context;
}

}  // namespace aliquot
