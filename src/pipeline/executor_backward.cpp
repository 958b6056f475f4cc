// The executor's backward passes, and the gradients between stages.
#include <ATen/ops/full_like.h>

#include "internals/keys.h"
#include "internals/nodes.h"
#include "params/scaled_backward.h"
#include "pipeline/executor.h"
#include "pipeline/fused_accumulation.h"
#include "tiles/local_tensor.h"

namespace aliquot {

/// The total count is not known until the end, and a sum's gradient may overflow fp16. So backward
/// runs on the sum over a typical count, which the last stage's ranks agree on.
void Executor::agree_on_divisor(double own_count, CallState& state) {
  if (state.totals.divisor > 0) return;
  state.totals.divisor = 1;
  if (!setting_.params.traits().loss_scaled) return;
  // A power of two, so that dividing by it rounds nothing.
  const auto exponents = setting_.params.shards().all_gather_distinct(
      setting_.mesh[kDataDims], state.call, std::ilogb(std::max(1.0, own_count)));
  state.totals.divisor = std::exp2(std::ranges::max(exponents, {}, &RankValue<int>::value).value);
}

Seeds Executor::seed_from_loss(InFlightPass& pass, CallState& state) {
  agree_on_divisor(pass.header.count, state);
  const std::optional<Loss> loss = std::exchange(pass.result.loss, {});
  if (!loss) return {};
  if (!loss->value.requires_grad())
    fail("the loss has no gradient; do not detach it, and train some parameter");
  watch_loss(loss->value);
  if (shape_.stages() == 1) {
    const at::Tensor seed = at::full_like(loss->value, 1 / state.totals.divisor);
    return {{gradient_edge(loss->value)}, {seed}};
  }
  const double scale = setting_.params.gradients().loss_scale() / state.totals.divisor;
  return {{std::exchange(pass.result.loss_edge, {})}, {at::full_like(loss->value, scale)}};
}

Seeds Executor::receive_gradients(const Action& action, InFlightPass& pass) {
  const Stopwatch watch(setting_.params.shards().times().wait);
  P2P& p2p = setting_.mesh.p2p();
  Seeds seeds;
  const auto receive = [&](int from) {
    const P2PMessage message =
        p2p.receive(key_of(action.micro_batch, concat("gradients", from, "/"), action.stage),
                    concat("the backward pass of stage ", from));
    auto header = decode<GradientHeader>(message.text);
    for (size_t i = 0; i < header.bases.size(); ++i) {
      const auto outlet = pass.result.outlets.find(header.bases[i]);
      if (outlet == pass.result.outlets.end()) {
        refuse_to_split("stage ", from, " has a gradient for a tensor that stage ", action.stage,
                        " did not keep");
      }
      seeds.edges.push_back(outlet->second.edge);
      seeds.gradients.push_back(tiles::from_local(workspace(), message.tensors[i], header.splits[i])
                                    .to(outlet->second.device));
    }
    return header;
  };
  pass.header = receive(action.stage + 1);
  pass.header.bases.clear();
  pass.header.splits.clear();
  for (const auto& [from, to] : pass.header.shortcuts) {
    if (to == action.stage) receive(from);
  }
  std::erase_if(pass.header.shortcuts, [&](const auto& each) { return each[1] == action.stage; });
  const std::string release_key = key_of(action.micro_batch, "release", action.stage);
  if (std::exchange(pass.awaits_release, false))
    p2p.receive(release_key, "the last stage's forward pass");
  pass.result.exposed.clear();
  pass.result.outlets.clear();
  return seeds;
}

void Executor::send_gradients(const Action& action, InFlightPass& pass) {
  const Unintercepted plain;
  const at::Device device = setting_.params.device();
  std::map<int, std::pair<GradientHeader, P2PMessage>> by_stage;
  GradientHeader& to_previous = by_stage[action.stage - 1].first = pass.header;
  for (const auto& [base, arrival] : std::exchange(*pass.result.arrivals, {})) {
    if (!arrival.gradient.defined()) continue;
    by_stage[arrival.stage].first.bases.push_back(base);
    const Split& split =
        by_stage[arrival.stage].first.splits.emplace_back(tiles::split_of(arrival.gradient));
    by_stage[arrival.stage].second.tensors.push_back(
        tiles::to_local(workspace(), arrival.gradient, split).to(device));
  }
  // The previous stage's message comes last, as it announces the others.
  for (auto& [stage, load] : by_stage) {
    const bool skips = stage + 1 < action.stage;
    if (skips) to_previous.shortcuts.push_back({action.stage, stage});
    load.second.text = encode(load.first);
    const auto key = key_of(action.micro_batch, concat("gradients", action.stage, "/"), stage);
    // The schedule has a place only for transfers between neighbours.
    std::invoke(skips ? &P2P::send : &P2P::send_in_order, setting_.mesh.p2p(),
                rank_of(stage, action.micro_batch), key, std::move(load.second));
  }
  if (!pass.split_backward) in_flight_.erase({action.micro_batch, action.stage});
}

void Executor::backward(const Action& action, CallState& state) {
  const PassKey key{action.micro_batch, action.stage};
  InFlightPass& pass = in_flight_.at(key);
  const bool weight_pass = action.kind == Action::Kind::kBackwardWeight;
  Seeds seeds = weight_pass             ? std::move(pass.rest)
                : is_last(action.stage) ? seed_from_loss(pass, state)
                                        : receive_gradients(action, pass);
  if (!weight_pass) terms_since_update_ += pass.header.count;
  {
    std::optional<PassScope> scaled;
    if (shape_.stages() > 1 && is_installed(Place::kLossScale))
      scaled.emplace(scaled_pass_context(setting_.params.gradients().loss_scale()));
    if (pass.suspended) resume_backward(pass.suspended);
    // A checkpointed function runs again in backward, and must find the same weights.
    const PassScope stashed(pass.stash);
    pass.split_backward = action.kind == Action::Kind::kBackwardInput;
    if (pass.split_backward && may_split_backward_ && !pass.result.checkpointed) {
      pass.rest = run_backward_input(std::move(seeds));
    } else {
      if (shape_.stages() > 1 && setting_.manager == nullptr && !pass.stash)
        fuse_gradient_accumulation(seeds, setting_.params.gradients());
      run_backward(seeds);
    }
  }
  if (weight_pass || (action.stage == 0 && !pass.split_backward)) in_flight_.erase(key);
}

}  // namespace aliquot
