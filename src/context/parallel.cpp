#include "context/parallel.h"

#include "context/lineage.h"
#include "internals/backward.h"
#include "params/sharded_params.h"
#include "tensor/replica_sync.h"
#include "tiles/local_tensor.h"
#include "tiles/tiler.h"

namespace aliquot {
namespace {

class ContextLayer final : public Layer {
 public:
  ContextLayer() : Layer(Place::kContextParallel) {}

  void run(Call& call, const Next& next) override;
};

/// Ordinary tensors must be equal on all ranks, and so must the generators.
struct CheckedGroup final : tiles::ContextGroup {
  explicit CheckedGroup(const std::shared_ptr<Mesh>& mesh)
      : ContextGroup(mesh), replicas(std::make_shared<ReplicaCheck>(mesh, Dims::kContext)) {}

  InstalledLayer layer{process_layer<ContextLayer>()};
  std::shared_ptr<ReplicaCheck> replicas;
  ReplicaSync replica_sync{*replicas};
};

size_t position_of_input(const Call& call) {
  return call.info.splits_input == InputRule::kTokens ? 1 : 0;
}

/// Splits the input of a layer of the model, unless it is split already.
void split_input(Call& call) {
  const size_t position = position_of_input(call);
  const at::Tensor input = call.arguments()[position].toTensor();
  if (find_tag(input) || !(is_plain(input) || is_tiled(input)) || input.numel() == 0 ||
      !tiles::split_of(input).is_whole() || call.keys.has_any(kWrapperKeys)) {
    return;
  }
  const std::shared_ptr<tiles::Tiler> tiler = tiles::tiler_at_work(call);
  if (!tiler || !tiler->workspace()->context) return;
  // Inside `gathered`, a rank may run the model by itself.
  const auto [params, parameter] = call.first_weight();
  if (tiler->is_model_gathered()) return;
  auto& group = dynamic_cast<CheckedGroup&>(*tiler->workspace()->context);
  const Split split = split_of_input(call, group.size());
  if (split.is_whole()) return;
  const std::vector<at::Tensor> lineage = lineage_of_operands(call);
  group.replica_sync.before(call, parameter, lineage);
  if (!in_backward()) {
    group.replicas->add_arguments(call);
    group.replicas->add_inputs(lineage);
  }
  call.rewrite()[position] = tiles::split_copy(tiler, input, split);
}

void ContextLayer::run(Call& call, const Next& next) {
  if (call.info.splits_input != InputRule::kNone) split_input(call);
  if (!call.is_primitive() || !call.info.reads_data()) return next(call);
  std::shared_ptr<tiles::ContextGroup> shared;
  for (const Operand& operand : call.operands()) {
    if (!shared) shared = tiles::context_of(operand.tensor);
  }
  if (!shared) {
    ReplicaCheck::note_kernel(call);
    return run_noting_lineage(call, next);
  }
  auto& group = dynamic_cast<CheckedGroup&>(*shared);
  group.replicas->add_arguments(call);
  group.replicas->add_inputs(lineage_of_operands(call));
  if (in_backward()) {
    group.replica_sync.note_backward();
    group.replicas->compare_after_backward();
  }
  next.opaque(call);
}

}  // namespace

Split split_of_input(const Call& call, int ranks) {
  if (call.info.splits_input == InputRule::kNone) return {};
  const at::Tensor& input = call.arguments()[position_of_input(call)].toTensor();
  const auto among = [&](int64_t first, int64_t end, const auto& make) {
    if (first < 0 || first >= end) return Split();
    const int64_t dim = tiles::longest_dim(input.sizes(), tiles::dims_between(first, end));
    return make(dim, input.size(dim), ranks);
  };
  const int64_t dims = input.dim();
  const c10::IValue& second = call.arguments()[1];
  switch (call.info.splits_input) {
    case InputRule::kSpatial:
      return among(dims - second.toTensor().dim() + 2, dims, tiles::even_split);
    case InputRule::kTokens:
      return among(dims > 1 ? dims - 1 : -1, dims, tiles::zigzag_split);
    case InputRule::kRows:
      return among(dims > 2 ? 0 : -1, dims - (second.isList() ? std::ssize(second.toListRef()) : 1),
                   tiles::zigzag_split);
    case InputRule::kNone:
      break;
  }
  return {};
}

std::shared_ptr<tiles::ContextGroup> run_context_parallel(const std::shared_ptr<Mesh>& mesh) {
  return mesh->grid().context > 1 ? std::make_shared<CheckedGroup>(mesh) : nullptr;
}

}  // namespace aliquot
