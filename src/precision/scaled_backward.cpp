#include "precision/scaled_backward.h"

#include <ATen/TensorOperators.h>

#include "internals/keys.h"
#include "internals/tensors.h"
#include "params/binding.h"
#include "precision/unscaled_hooks.h"

namespace aliquot {
namespace {

/// Travels in torch's thread-local state, so it reaches autograd's threads and no others.
struct ScaledPass final : c10::DebugInfoBase {
  explicit ScaledPass(double factor) : scale(factor) {}

  const double scale;
  std::vector<std::shared_ptr<Binding>> models;
  std::mutex mutex;
  /// Compared only with tensors that are alive, and one from before the pass has another address.
  std::unordered_set<TensorId> made;
};

constexpr std::string_view kScaledPassName = "aliquot's loss scale";

/// Older releases of torch have only a fixed list of kinds.
template <class Kind = c10::DebugInfoKind>
Kind scaled_pass_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return Kind::TEST_INFO_2;
  } else {
    return Kind(&kScaledPassName);
  }
}

ScaledPass* scaled_pass() {
  return dynamic_cast<ScaledPass*>(c10::ThreadLocalDebugInfo::get(scaled_pass_kind()));
}

/// The nodes under a pass's roots.
struct BackwardGraph {
  std::unordered_set<Node*> nodes;
  /// The trained fp16 models that it reaches.
  std::vector<std::shared_ptr<Binding>> models = {};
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
  const auto bindings = Binding::all();
  std::set<Binding*> reached;
  for (Node* node : graph.nodes) {
    if (!is_accumulator(node)) continue;
    const auto owner = std::ranges::find_if(
        bindings, [&](const auto& each) { return each->gradients().owns(node); });
    if (owner == bindings.end()) {
      graph.other_leaves.push_back(node);
    } else {
      reached.insert(owner->get());
    }
  }
  // Reentrant checkpoints may hide all trained parameters, as with LoRA.
  const bool hidden = reached.empty() && graph.has_node("Checkpoint");
  for (const auto& binding : bindings) {
    if (binding->traits().loss_scaled && (hidden || reached.contains(binding.get())))
      graph.models.push_back(binding);
  }
  return graph;
}

/// Of a pass inside `outer`, the leaves that do not hand their gradients back to it. If it has made
/// none by an operator, they cannot be told apart.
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
  const auto pass = std::make_shared<ScaledPass>(scale);
  if (call.accumulates) pass->models = graph.models;
  const UnscaledHooks hooks(graph.nodes, scale);
  std::vector<std::shared_ptr<void>> unscaling;
  for (Node* leaf : call.accumulates ? graph.other_leaves : std::vector<Node*>()) {
    // A pass inside this one that reaches the same leaf has a hook of its own.
    unscaling.push_back(
        add_passing_hook(leaf, [own = pass.get(), scale](const TensorList& gradients) {
          return scaled_pass() == own ? times(gradients, 1 / scale) : gradients;
        }));
  }
  const c10::DebugInfoGuard guard(scaled_pass_kind(), pass);
  return call.run(seeds, keep_graph);
}

/// No step follows to notice an overflow, so the pass is then run again with no scale.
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

/// Under vmap and torch.func, results cannot be looked at.
bool is_transformed(const at::Tensor& seed) {
  constexpr c10::DispatchKeySet kTransforms{c10::DispatchKey::Batched,
                                            c10::DispatchKey::FuncTorchBatched,
                                            c10::DispatchKey::FuncTorchGradWrapper};
  return seed.defined() && seed.key_set().has_any(kTransforms);
}

}  // namespace

TensorList run_scaled(const BackwardCall& call) {
  if (!Binding::any_loss_scaled() || std::ranges::any_of(call.seeds, is_transformed))
    return call.run(call.seeds, call.keep_graph);
  BackwardGraph graph = survey_graph(call.roots);
  if (ScaledPass* outer = scaled_pass()) {
    if (in_backward()) graph.other_leaves = lasting_leaves(*outer, std::move(graph.other_leaves));
    // A pipeline stage's inputs hand their gradients to the stage before.
    if (!in_backward()) graph.other_leaves.clear();
    return run_at_scale(call, graph, outer->scale, call.seeds, call.keep_graph);
  }
  if (graph.models.empty()) return call.run(call.seeds, call.keep_graph);
  double scale = INFINITY;
  for (const auto& model : graph.models) scale = std::min(scale, model->gradients().loss_scale());
  if (!call.accumulates) return return_gradients(call, graph, scale);
  return run_at_scale(call, graph, scale, times(call.seeds, scale), call.keep_graph);
}

void watch_loss(const at::Tensor& loss) {
  if (!Binding::any_loss_scaled() || !loss.requires_grad() || !loss.grad_fn() ||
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

void note_results(Arguments results) {
  ScaledPass* pass = scaled_pass();
  if (pass == nullptr) return;
  const std::lock_guard lock(pass->mutex);
  for_each_tensor(results, [&](size_t, const at::Tensor& tensor) {
    if (!tensor.requires_grad()) pass->made.insert(tensor_id(tensor));
  });
}

ScaledAlready::ScaledAlready(double scale)
    : guard_(scaled_pass_kind(), std::make_shared<ScaledPass>(scale)) {}

UnscaledScope::UnscaledScope()
    : guard_(scaled_pass_kind(), std::make_shared<c10::DebugInfoBase>()) {}

double backward_scale() {
  const ScaledPass* pass = scaled_pass();
  return pass == nullptr ? 1 : pass->scale;
}

}  // namespace aliquot
