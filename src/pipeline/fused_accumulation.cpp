#include "pipeline/fused_accumulation.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mm.h>

#include <map>

#include "internals/keys.h"
#include "internals/matmul_nodes.h"

namespace aliquot {
namespace {

using torch::autograd::SavedVariable;

constexpr int64_t kSmallestWeight = int64_t{1} << 14;
/// With more rows, the accumulation costs nothing beside the matmul.
constexpr int64_t kMostRows = 512;

/// Whether `sum.addmm_(left, right)` rounds as `sum + left @ right` does. That depends on how the
/// BLAS divides the work, and so on shapes and threads, but not on the values.
bool rounds_alike(const at::Tensor& left, const at::Tensor& right) {
  thread_local std::map<std::vector<int64_t>, bool> known;
  const auto [entry, fresh] =
      known.try_emplace({left.size(0), left.size(1), right.size(1), left.stride(0), left.stride(1),
                         right.stride(0), right.stride(1), at::get_num_threads()});
  if (!fresh) return entry->second;
  const auto trial = [](const at::Tensor& like) {
    const int64_t extent = like.stride(0) * like.size(0) + like.stride(1) * like.size(1) + 1;
    return at::arange(extent, like.options()).sin_().as_strided(like.sizes(), like.strides());
  };
  const at::Tensor one = trial(left);
  const at::Tensor other = trial(right);
  const at::Tensor unfused = one.mm(other);
  const at::Tensor sum = unfused.cos();
  unfused.add_(sum);
  return entry->second = sum.addmm_(one, other).equal(unfused);
}

struct AccumulateWeightGradient final : torch::autograd::FunctionPostHook {
  Gradients* gradients = nullptr;
  int parameter = 0;
  SavedVariable* input = nullptr;
  bool transposed = false;

  TensorList operator()(const TensorList& outputs, const TensorList& inputs) override {
    if (!inputs[0].defined()) return outputs;
    const at::Tensor saved = input->unpack();
    const at::Tensor left = transposed ? inputs[0].t() : saved.t();
    const at::Tensor right = transposed ? saved : inputs[0];
    const auto is_simple = [](const at::Tensor& tensor) {
      return tensor.layout() == at::kStrided && tensor.scalar_type() == at::kFloat &&
             tensor.is_non_overlapping_and_dense();
    };
    const bool added = is_simple(left) && is_simple(right) && left.size(1) <= kMostRows &&
                       rounds_alike(left, right) &&
                       gradients->add_in_place(parameter, [&](at::Tensor sum, bool adding) {
                         const Intercepted may_be_a_weight;
                         adding ? sum.addmm_(left, right) : at::mm_out(sum, left, right);
                       });
    if (!added) gradients->add(parameter, left.mm(right));
    return outputs;
  }
};

}  // namespace

void fuse_gradient_accumulation(const Seeds& seeds, Gradients& gradients) {
  std::unordered_set<Node*> nodes;
  std::unordered_map<Node*, int> edges_to;
  for (const Edge& edge : seeds.edges) {
    ++edges_to[edge.function.get()];
    if (!nodes.contains(edge.function.get())) nodes.merge(reachable_from(edge.function.get()));
  }
  for (Node* node : nodes) {
    for (const Edge& edge : node->next_edges()) ++edges_to[edge.function.get()];
  }
  std::vector<Edge*> taken;
  for (Node* node : nodes) {
    const auto [input, to_weight] = as_matmul(node);
    // A checkpoint's hooks give a tensor only once.
    if (input == nullptr || !to_weight->is_valid() || input->has_hooks() ||
        !node->post_hooks().empty()) {
      continue;
    }
    Node* next = to_weight->function.get();
    const bool transposed = next->name() == "TBackward0";
    if (transposed && (has_any_hooks(*next) || edges_to[next] > 1)) continue;
    Node* accumulator = transposed ? next->next_edge(0).function.get() : next;
    const int parameter = edges_to[accumulator] == 1 ? gradients.unwatched(accumulator) : -1;
    if (parameter < 0) continue;
    const at::Tensor& weight = leaf_of(accumulator);
    if (weight.numel() < kSmallestWeight || weight.scalar_type() != at::kFloat ||
        weight.dim() != 2 || !weight.is_contiguous() || !weight.is_cpu()) {
      continue;
    }
    auto hook = std::make_unique<AccumulateWeightGradient>();
    hook->gradients = &gradients;
    hook->parameter = parameter;
    hook->input = input;
    hook->transposed = transposed;
    node->add_post_hook(std::move(hook));
    taken.push_back(to_weight);
  }
  // Edges are cut last, as that frees nodes.
  for (Edge* edge : taken) *edge = {};
}

}  // namespace aliquot
