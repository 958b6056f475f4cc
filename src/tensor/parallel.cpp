// The layers of tensor parallelism, which choose how each operator on a sharded tensor runs.
#include "tensor/parallel.h"

#include "dispatch/layer.h"
#include "dispatch/region.h"
#include "internals/nodes.h"
#include "tensor/rules.h"
#include "tensor/sharded_activation.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

/// The sharding rules that have code of their own.
constexpr auto kSplitRules = std::to_array<std::pair<ShardingRule, SplitRule>>({
    {ShardingRule::kPointwise, split_pointwise},
    {ShardingRule::kMatmul, split_matmul},
    {ShardingRule::kAttention, split_attention},
    {ShardingRule::kEmbedding, split_embedding},
    {ShardingRule::kRenormRows, split_renorm},
    {ShardingRule::kCrossEntropy, split_cross_entropy},
    {ShardingRule::kDropout, split_native_dropout},
    {ShardingRule::kNorm, split_norm},
    {ShardingRule::kConcatenation, split_concatenation},
    {ShardingRule::kAlongDim, split_along},
});

/// Which of a call's operands are sharded, and by which tensor-parallel group.
struct SplitSurvey {
  bool activations = false;
  bool weights = false;
  bool head = false;
  /// An operand is a weight of another pipeline stage, or a placeholder gradient.
  bool without_data = false;
  /// The group and index of the first weight, sharded or not, of a tensor-parallel model.
  std::shared_ptr<TensorParallelGroup> tp_group = nullptr;
  int parameter = -1;
  /// The group of the first sharded weight or activation.
  std::shared_ptr<TensorParallelGroup> splitter = nullptr;

  explicit SplitSurvey(const Call& call) {
    for (const auto& [tensor, position, usage, tag] : call.operands()) {
      activations = activations || is_split(tensor);
      if (!splitter) splitter = tp_group_of_activation(tensor);
      const std::shared_ptr<ShardedParams> params = tag ? tag->owner.lock() : nullptr;
      std::shared_ptr<TensorParallelGroup> own = params ? params->tp_group.lock() : nullptr;
      if (!tag || !own) continue;
      const Split* split = own->split_of(tag->parameter);
      if (tag->gradient || (tag->non_local && split == nullptr)) {
        without_data = true;
        continue;
      }
      weights = weights || tag->non_local;
      if (!splitter && tag->non_local) splitter = own;
      head = head || (tag->non_local && own->is_head(tag->parameter));
      if (tp_group) continue;
      tp_group = std::move(own);
      parameter = tag->parameter;
    }
  }
};

void make_all_whole(ConstArguments values) {
  for_each_tensor(values, [](size_t, const at::Tensor& tensor) { make_whole(tensor); });
}

class ReplicaSyncLayer final : public Layer {
 public:
  ReplicaSyncLayer() : Layer(Place::kReplicaSync) {}

  void run(Call& call, const Next& next) override {
    if (call.has_descriptors()) {
      const SplitSurvey found(call);
      if (found.tp_group && !found.without_data)
        found.tp_group->replica_sync().before(call, found.parameter);
    }
    next(call);
  }
};

class NondeterminismLayer final : public Layer {
 public:
  NondeterminismLayer() : Layer(Place::kNondeterminism) {}

  void run(Call& call, const Next& next) override {
    ReplicaCheck::note_kernel(call);
    next(call);
  }
};

class TensorParallelLayer final : public Layer {
 public:
  TensorParallelLayer() : Layer(Place::kTensorParallel) {}

  void run(Call& call, const Next& next) override {
    const SplitSurvey found(call);
    if (found.without_data || (!found.activations && !found.weights)) return next(call);

    const ShardingRule rule = call.info.sharding;
    const bool exposed = in_custom_function();
    if (exposed || rule == ShardingRule::kExposesMemory) make_all_whole(call.arguments());
    if (!call.info.reads_data() || rule == ShardingRule::kDecomposes ||
        (call.info.is_view && call.info.is_aten) || draws_on_a_cpu(call)) {
      return next(call);
    }
    // Rules write to the first argument, or to none.
    const bool has_out = std::ranges::any_of(call.op.schema().arguments(), &c10::Argument::is_out);
    for (const auto& [each, code] : kSplitRules) {
      if (each == rule && !has_out && follow_rule(code, call, found, exposed)) return;
    }
    make_all_whole(call.arguments());
    if (!found.weights) return next(call);
    // The layer below sees all-gathered copies, which require no gradient in a custom Function.
    ReplicaCheck::note_kernel(call);
    run_with_whole_weights(call);
  }

 private:
  /// False if the rule does not cover the call.
  static bool follow_rule(SplitRule code, Call& call, const SplitSurvey& found, bool exposed) {
    // The operators that a rule calls have inputs that differ by rank.
    const HiddenFrom unsynchronized(Place::kReplicaSync);
    const HiddenFrom uncompared(Place::kNondeterminism);
    // An in-place write to a weight keeps each rank's shard of that rank's own operands.
    const bool edits = !found.activations && call.op.schema().is_mutable();
    if (!edits) found.splitter->replicas().add_arguments(call);
    SplitCall split_call(call);
    if (!code(split_call)) return false;
    const bool for_reading = is_for_reading(call, found);
    if (exposed || for_reading) make_all_whole(call.results());
    // An evaluation has no backward pass to end with the comparison.
    if (for_reading && found.head) found.splitter->replicas().compare();
    return true;
  }

  /// On a CPU, attention with dropout decomposes into operators that draw the full mask.
  static bool draws_on_a_cpu(const Call& call) {
    constexpr size_t kDropout = 4;
    return call.info.sharding == ShardingRule::kAttention &&
           call.arguments()[kDropout].toDouble() > 0 &&
           call.arguments().front().toTensor().is_cpu();
  }

  /// Logits and copies of weights that have no gradient. The program may look at those on one rank
  /// alone, which is too late for an all-gather.
  static bool is_for_reading(const Call& call, const SplitSurvey& found) {
    if (call.info.sharding == ShardingRule::kMatmul)
      return found.head && !c10::GradMode::is_enabled();
    const c10::IValue& result = call.results().front();
    return !found.activations && result.isTensor() && !result.toTensor().requires_grad();
  }
};

}  // namespace

std::array<InstalledLayer, 3> install_tensor_parallel_layers() {
  return {InstalledLayer(process_layer<ReplicaSyncLayer>()),
          InstalledLayer(process_layer<TensorParallelLayer>()),
          InstalledLayer(process_layer<NondeterminismLayer>())};
}

std::shared_ptr<ReplicaCheck> run_tensor_parallel(const std::shared_ptr<ShardedParams>& params,
                                                  const std::shared_ptr<Mesh>& mesh,
                                                  const std::vector<ParameterPlacement>& placements,
                                                  bool recomputing) {
  if (mesh->grid().tensor == 1) return nullptr;
  auto tp_group = std::make_shared<TensorParallelGroup>(mesh, placements, recomputing);
  params->tp_group = tp_group;
  auto kept = std::make_shared<std::vector<std::shared_ptr<void>>>(1, tp_group);
  int head = -1;
  for (int parameter = 0; parameter < params->weights().count(); ++parameter) {
    const at::Tensor& weight = params->weights().user_tensor(parameter);
    if (!placements[parameter].split.is_whole() && weight.dim() == 2) head = parameter;
    const NodePtr accumulator = try_get_grad_accumulator(weight);
    if (!accumulator) continue;
    kept->push_back(add_passing_hook(accumulator.get(), [tp_group](const TensorList& gradients) {
      tp_group->replicas().add_gradient(gradients[0]);
      return gradients;
    }));
  }
  // The last sharded matrix is taken for the model's output head.
  if (head >= 0) tp_group->mark_head(head);
  return {kept, &tp_group->replicas()};
}

}  // namespace aliquot
