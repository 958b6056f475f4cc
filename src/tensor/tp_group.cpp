#include "tensor/tp_group.h"

#include <ATen/SequenceNumber.h>

#include "base/error.h"
#include "internals/backward.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "shard/local_shard.h"
#include "tensor/geometry.h"
#include "tiles/local_tensor.h"

namespace aliquot {
namespace {

constexpr const char* kSum = "a sum over the tensor-parallel ranks";

/// A weight's memory can be read only by an operator.
at::Tensor readable_data(const at::Tensor& tensor) {
  at::Tensor data = without_history(tensor);
  if (is_tiled(data)) return data;
  return find_tag(data) ? data.clone(at::MemoryFormat::Contiguous) : data.contiguous();
}

}  // namespace

at::Tensor new_alias(const at::Tensor& tensor) {
  const Unintercepted plain;
  return tensor.tensor_data();
}

at::Tensor without_history(const at::Tensor& tensor) {
  if (tensor._fw_grad(0).defined())
    fail(
        "forward-mode differentiation cannot pass through split layers or experts; leave tensor= "
        "and experts= out");
  return tensor.requires_grad() ? new_alias(tensor) : tensor;
}

const Split* TensorParallelGroup::split_of(int parameter) const {
  const ParameterPlacement& placement = placements_[parameter];
  return placement.is_at(mesh_->place().pipeline_rank) ? &placement.split : nullptr;
}

NodePtr TensorParallelGroup::node_before(
    const char* name, const at::Tensor& input,
    std::function<at::Tensor(TensorParallelGroup&, const at::Tensor&)> backward) {
  auto body = [tp_group = shared_from_this(), backward = std::move(backward)](TensorList given) {
    tp_group->replica_sync().note_backward();
    if (given[0].defined()) given[0] = backward(*tp_group, given[0]);
    return given;
  };
  return make_node(name, {gradient_edge(input)}, std::move(body));
}

NodePtr TensorParallelGroup::slicing_node(const char* name, const at::Tensor& part,
                                          const Split& split) {
  return node_before(name, part, [split](TensorParallelGroup& tp_group, auto& gradient) {
    tp_group.replicas().add_gradient(gradient);
    return tp_group.take(gradient, split);
  });
}

at::Tensor TensorParallelGroup::sum(const at::Tensor& term) {
  const at::Tensor data = readable_data(term);
  at::Tensor total;
  {
    const Unintercepted plain;
    const auto retired = partitioned_->before_collective();
    total = tiles::map_local(
        data, [&](const at::Tensor& own) { return mesh_->tensor().all_reduce(own, kSum); });
  }
  if (!is_recorded(term)) return total;
  auto slice = std::make_shared<std::shared_ptr<void>>();
  if (recomputing_ && !in_backward() && !is_tiled(total)) *slice = partitioned_->partition(total);
  const auto backward = [slice](TensorParallelGroup& tp_group, const at::Tensor& whole) {
    if (!torch::autograd::get_current_graph_task_keep_graph()) slice->reset();
    tp_group.replicas().add_gradient(whole);
    return tp_group.share(whole);
  };
  give_history(total, node_before("SumOfPartsBackward", term, backward));
  return total;
}

at::Tensor TensorParallelGroup::share(const at::Tensor& whole) {
  if (!is_recorded(whole)) return whole;
  at::Tensor shared = without_history(whole);
  NodePtr node = last_shared_ ? last_shared_->lock() : NodePtr();
  // A weight's edge is the same in every pass, and passes must not come to share nodes.
  const bool overlaps = !mesh_->device().is_cpu();
  const auto input_of = [&](const NodePtr& last) {
    return (overlaps ? last->next_edge(0).function : last)->next_edge(0);
  };
  if (!node || input_of(node) != gradient_edge(whole) || find_tag(whole)) {
    node = overlaps ? overlapping_sum_node(whole)
                    : node_before("SharedInputBackward", whole, &TensorParallelGroup::sum);
    node->add_input_metadata(shared);
    last_shared_.emplace(node);
  }
  set_gradient_edge(shared, {node, 0});
  return shared;
}

NodePtr TensorParallelGroup::overlapping_sum_node(const at::Tensor& whole) {
  const auto end = std::make_shared<Await>([] {});
  const NodePtr wait = node_before("AllReduceWaitBackward", whole, [end](auto&, auto& total) {
    (*end)();
    return total;
  });
  wait->add_input_metadata(whole);
  // It leaves a number between the two nodes'.
  at::sequence_number::get_and_increment();
  const auto start = [end, tp_group = shared_from_this()](TensorList given) -> TensorList {
    if (!given[0].defined()) return given;
    // Anomaly detection reads each node's results.
    if (is_recorded(given[0]) || is_tiled(given[0]) || torch::autograd::AnomalyMode::is_enabled())
      return {tp_group->sum(given[0])};
    const at::Tensor data = readable_data(given[0]);
    const Unintercepted plain;
    const auto retired = tp_group->partitioned_->before_collective();
    return {tp_group->mesh_->tensor().start_all_reduce(data, kSum, *end)};
  };
  return make_node("SharedInputBackward", {Edge(wait, 0)}, start);
}

std::optional<uint64_t> TensorParallelGroup::during_all_reduce_of(const at::Tensor& shared) const {
  const NodePtr node = last_shared_ ? last_shared_->lock() : NodePtr();
  if (!node || mesh_->device().is_cpu() || shared.grad_fn() != node) return std::nullopt;
  return node->sequence_nr() - 1;
}

at::Tensor TensorParallelGroup::join(const at::Tensor& part, const Split& split) {
  const at::Tensor data = readable_data(part);
  at::Tensor whole;
  {
    const Unintercepted plain;
    const NoAutocast no_autocast;
    const auto retired = partitioned_->before_collective();
    const auto gather = [&](const at::Tensor& own) {
      std::vector<int64_t> sizes = own.sizes().vec();
      std::vector<std::vector<int64_t>> shapes(size(), sizes);
      for (int each = 0; each < size(); ++each) shapes[each][split.dim] = split.length(each);
      const std::vector<at::Tensor> parts =
          mesh_->tensor().all_gather(own, shapes, "a gather from the tensor-parallel ranks");
      sizes[split.dim] = total_length(split);
      return LocalShard{.whole_shape = sizes, .split = split}.join(parts).contiguous();
    };
    whole = tiles::map_local(data, gather, split.dim);
  }
  if (is_recorded(part)) give_history(whole, slicing_node("JoinPartsBackward", part, split));
  return whole;
}

at::Tensor TensorParallelGroup::take(const at::Tensor& whole, const Split& split) {
  const LocalShard own{.whole_shape = whole.sizes().vec(), .split = split, .tensor_rank = rank()};
  at::Tensor part = own.take(without_history(whole));
  if (!is_recorded(whole)) return part;
  part = new_alias(part);
  const auto backward = [split](auto& group, auto& given) { return group.join(given, split); };
  give_history(part, node_before("TakePartBackward", whole, backward));
  return part;
}

}  // namespace aliquot
