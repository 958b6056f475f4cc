#include "experts/dispatcher.h"

#include <ATen/ops/zeros.h>

#include "base/error.h"
#include "comm/tensors.h"
#include "experts/shared_tokens.h"
#include "internals/keys.h"
#include "io/checksum.h"
#include "tensor/tp_group.h"

namespace aliquot {
namespace {

using Counts = TokenDispatcher::Counts;

at::Tensor exchange_tokens(const Axis& ranks, const at::Tensor& sent, const Counts& counts,
                           const std::string& call) {
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  const int me = ranks.rank();
  const std::vector<int64_t> incoming = TokenDispatcher::reversed(counts)[me];
  const at::Tensor own = ordinary(without_history(sent)).view({-1});
  at::Tensor received =
      own.new_empty({std::accumulate(incoming.begin(), incoming.end(), int64_t{0})});
  AllToAll parts{transformed(own.split_with_sizes(counts[me]), flat_bytes),
                 transformed(received.split_with_sizes(incoming), flat_bytes)};
  parts.receive[me].copy_(parts.send[me]);
  for (int from = 0; from < ranks.size(); ++from) {
    for (int to = 0; to < ranks.size(); ++to) {
      if (from != to)
        parts.longest = std::max(parts.longest, counts[from][to] * own.element_size());
    }
  }
  if (parts.longest == 0) return received;
  ranks.start_all_to_all(parts, call,
                         concat("exchanges ", own.scalar_type(), " tokens (",
                                to_hex(checksum(encode(counts))), ")"))();
  return received;
}

/// It saves a tensor. So a checkpointed function is run again as far as this node on every rank,
/// and before any rank's backward all-to-all.
struct FinishedExpertsBackward final : Node {
  using Node::Node;
  std::string name() const override { return "FinishedExpertsBackward"; }
  void release_variables() override { link.reset_data(); }

  TensorList apply(TensorList&& given) override {
    before();
    given.push_back(link.unpack());
    return std::move(given);
  }

  torch::autograd::SavedVariable link;
  std::function<void()> before;
};

}  // namespace

Counts TokenDispatcher::reversed(const Counts& counts) {
  Counts back = counts;
  for (size_t from = 0; from < counts.size(); ++from) {
    for (size_t to = 0; to < counts.size(); ++to) back[to][from] = counts[from][to];
  }
  return back;
}

TokenDispatcher::TokenDispatcher(std::shared_ptr<const Axis> ranks, const std::string& layer,
                                 at::Device device, std::function<void()> after_experts)
    : ranks_(std::move(ranks)),
      call_(concat("the tokens of '", layer, "'")),
      link_(at::device(device).dtype(at::kFloat)),
      after_experts_(std::move(after_experts)) {}

at::Tensor TokenDispatcher::all_to_all(const at::Tensor& sent, const Counts& counts,
                                       bool has_gradient) {
  if (!ranks_) return sent.reshape({-1});
  at::Tensor received = exchange_tokens(*ranks_, sent, counts, call_);
  if (!c10::GradMode::is_enabled() || !received.is_floating_point()) return received;
  // The link is a tensor of the device's, so that its thread runs the node.
  const auto backward =
      [ranks = ranks_, call = call_, link = link_, has_gradient, back = reversed(counts),
       first = last_.is_valid() ? nullptr : after_experts_, sizes = sent.sizes().vec(),
       count = received.numel(), options = received.options()](const TensorList& given) {
        if (first) first();
        TensorList gradients{{}, at::zeros({}, link)};
        if (!has_gradient) return gradients;
        const at::Tensor own = given[0].defined() ? given[0] : at::zeros({count}, options);
        gradients[0] = exchange_tokens(*ranks, own, back, call).view(sizes);
        return gradients;
      };
  const NodePtr node = make_node("AllToAllBackward", {gradient_edge(sent), last_}, backward);
  has_gradient ? give_history(received, node) : void(node->add_input_metadata(received));
  last_ = {node, node->add_input_metadata(at::zeros({}, link_))};
  is_needed_ = is_needed_ || has_gradient;
  return received;
}

TensorList TokenDispatcher::finish(const TensorList& results,
                                   std::function<void()> before_backward) {
  if (!is_needed_) return results;
  if (results.empty()) {
    fail(call_,
         " travel, and the module that calls those experts gives no floating-point tensor; "
         "return its result, alone or in a tuple, a dict or a dataclass");
  }
  torch::autograd::edge_list edges =
      transformed(results, [](const at::Tensor& each) { return gradient_edge(each); });
  edges.push_back(std::exchange(last_, {}));
  auto owned = std::make_unique<FinishedExpertsBackward>(std::move(edges));
  owned->before = std::move(before_backward);
  owned->link = {at::zeros({}, link_), /*is_output=*/false};
  const NodePtr node(std::move(owned));
  return transformed(results, [&](const at::Tensor& result) {
    at::Tensor alias = new_alias(result);
    give_history(alias, node);
    return alias;
  });
}

}  // namespace aliquot
