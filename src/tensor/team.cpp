#include "tensor/team.h"

#include <ATen/ops/cat.h>

#include "base/error.h"
#include "internals/backward.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"

namespace aliquot {
namespace {

/// A weight's memory can be read only by an operator.
at::Tensor readable_data(const at::Tensor& tensor) {
  const at::Tensor data = without_history(tensor);
  return find_tag(data) ? data.clone(at::MemoryFormat::Contiguous) : data.contiguous();
}

}  // namespace

bool is_recorded(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

at::Tensor without_history(const at::Tensor& tensor) {
  if (tensor._fw_grad(0).defined()) {
    fail("forward-mode differentiation cannot pass through split layers; use tensor=1");
  }
  const Unintercepted plain;
  return tensor.requires_grad() ? tensor.tensor_data() : tensor;
}

Team::Team(const std::shared_ptr<Mesh>& mesh, std::vector<Holding> holdings, bool recomputing)
    : mesh_(mesh),
      holdings_(std::move(holdings)),
      heads_(holdings_.size()),
      recomputing_(recomputing),
      replicas_(std::make_shared<ReplicaCheck>(mesh)),
      in_step_(mesh->tensor(), *replicas_),
      slices_(mesh) {}

const Split* Team::split_of(int parameter) const {
  const Holding& holding = holdings_[parameter];
  return holding.is_at(mesh_->place().position) ? &holding.split : nullptr;
}

NodePtr Team::node_before(const char* name, const at::Tensor& input,
                          std::function<at::Tensor(Team&, const at::Tensor&)> backward) {
  return make_node(name, {gradient_edge(input)},
                   [team = shared_from_this(), backward = std::move(backward)](TensorList given) {
                     team->in_step().note_backward();
                     if (given[0].defined()) given[0] = backward(*team, given[0]);
                     return given;
                   });
}

at::Tensor Team::sum(const at::Tensor& term) {
  const at::Tensor data = readable_data(term);
  at::Tensor total;
  {
    const Unintercepted plain;
    const auto retired = slices_.before_collective();
    total = mesh_->tensor().all_reduce(data, "a sum over the tensor-parallel ranks");
  }
  if (!is_recorded(term)) return total;
  auto slice = std::make_shared<std::shared_ptr<void>>();
  if (recomputing_ && !in_backward()) *slice = slices_.divide(total);
  give_history(
      total, node_before("SumOfPartsBackward", term, [slice](Team& team, const at::Tensor& whole) {
        if (!torch::autograd::get_current_graph_task_keep_graph()) slice->reset();
        team.replicas().add_gradient(whole);
        return team.share(whole);
      }));
  return total;
}

at::Tensor Team::share(const at::Tensor& whole) {
  if (!is_recorded(whole)) return whole;
  at::Tensor shared = without_history(whole);
  NodePtr node = last_shared_ ? last_shared_->lock() : NodePtr();
  // A weight's edge is the same in every pass, and passes must not come to share nodes.
  if (!node || node->next_edge(0) != gradient_edge(whole) || find_tag(whole)) {
    node = node_before("SharedInputBackward", whole,
                       [](Team& team, const at::Tensor& term) { return team.sum(term); });
    node->add_input_metadata(shared);
    last_shared_.emplace(node);
  }
  set_gradient_edge(shared, {node, 0});
  return shared;
}

at::Tensor Team::join(const at::Tensor& part, const Split& split) {
  const at::Tensor data = readable_data(part);
  at::Tensor whole;
  {
    const Unintercepted plain;
    const NoAutocast no_autocast;
    const auto retired = slices_.before_collective();
    const std::vector<at::Tensor> parts =
        mesh_->tensor().all_gather(data, "a gather from the tensor-parallel ranks");
    std::vector<int64_t> taken(parts.size());
    std::vector<at::Tensor> pieces;
    pieces.reserve(split.runs.size());
    for (const auto& [length, rank] : split.runs) {
      c10::DimVector expected(data.sizes());
      expected[split.dim] = split.length(rank);
      if (taken[rank] == 0 && parts[rank].sizes() != c10::IntArrayRef(expected)) {
        fail("tensor-parallel rank ", rank, " has a part of shape ", parts[rank].sizes(), ", not ",
             c10::IntArrayRef(expected), "; these ranks must run the same code on the same data");
      }
      pieces.push_back(parts[rank].narrow(split.dim, taken[rank], length));
      taken[rank] += length;
    }
    whole = at::cat(pieces, split.dim).contiguous();
  }
  if (!is_recorded(part)) return whole;
  give_history(whole, node_before("JoinPartsBackward", part, [split](Team& team, auto& gradient) {
                 team.replicas().add_gradient(gradient);
                 return team.take(gradient, split);
               }));
  return whole;
}

at::Tensor Team::take(const at::Tensor& whole, const Split& split) {
  const at::Tensor data = without_history(whole);
  const std::vector<Range> ranges = split.ranges(rank());
  std::vector<at::Tensor> pieces;
  pieces.reserve(ranges.size());
  for (const Range range : ranges)
    pieces.push_back(data.narrow(split.dim, range.begin, range.size()));
  at::Tensor part = pieces.size() == 1 ? pieces.front() : at::cat(pieces, split.dim);
  if (!is_recorded(whole)) return part;
  {
    const Unintercepted plain;
    part = part.tensor_data();
  }
  give_history(part, node_before("TakePartBackward", whole, [split](Team& team, auto& gradient) {
                 return team.join(gradient, split);
               }));
  return part;
}

}  // namespace aliquot
