// The executor's backward passes, and the gradients between stages.
#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "internals/keys.h"
#include "internals/nodes.h"
#include "params/scaled_backward.h"
#include "pipeline/executor.h"
#include "pipeline/products.h"

namespace aliquot {
namespace {

/// The header of a P2P message of gradients. The message to the previous stage is always sent, and
/// announces those that skip a stage.
struct Waybill {
  std::vector<int> roots;
  double count = 0;
  /// Pairs of stages, from and to, between which gradients skip a stage.
  std::vector<int> shortcuts = {};

  auto fields() { return std::tie(roots, count, shortcuts); }
};

}  // namespace

/// The total count is not known until the end, and a sum's gradient may overflow fp16. So backward
/// runs on the sum over a typical count, which the last stage's ranks agree on.
void Executor::agree_on_divisor(double own_count, Turn& turn) {
  if (turn.tally.divisor > 0) return;
  turn.tally.divisor = 1;
  if (!setting_.binding.traits().loss_scaled) return;
  const std::vector<double> counts =
      setting_.binding.shards().meet(setting_.mesh.archipelago(), turn.call, own_count);
  // A power of two, so that dividing by it rounds nothing.
  turn.tally.divisor = std::exp2(std::ilogb(std::max(1.0, std::ranges::max(counts))));
}

Seeds Executor::seed_from_loss(Flight& flight, Turn& turn) {
  agree_on_divisor(flight.count, turn);
  const std::optional<Loss> loss = std::exchange(flight.result.loss, {});
  if (!loss) return {};
  if (!loss->value.requires_grad())
    fail("the loss has no gradient; do not detach it, and train some parameter");
  watch_loss(loss->value);
  if (shape_.stages() == 1) {
    const at::Tensor seed = at::full_like(loss->value, 1 / turn.tally.divisor);
    return {{gradient_edge(loss->value)}, {seed}};
  }
  const double scale = setting_.binding.gradients().loss_scale() / turn.tally.divisor;
  return {{std::exchange(flight.result.loss_edge, {})}, {at::full_like(loss->value, scale)}};
}

Seeds Executor::receive_gradients(const Action& action, Flight& flight) {
  const Stopwatch watch(setting_.binding.shards().times().wait);
  Courier& courier = setting_.mesh.courier();
  Seeds seeds;
  const auto receive = [&](int from) {
    const Parcel parcel =
        courier.receive(key_of(action.micro_batch, concat("gradients", from, "/"), action.stage),
                        concat("the backward pass of stage ", from));
    auto waybill = decode<Waybill>(parcel.text);
    for (size_t i = 0; i < waybill.roots.size(); ++i) {
      const auto outlet = flight.result.outlets.find(waybill.roots[i]);
      if (outlet == flight.result.outlets.end()) {
        refuse_to_split("stage ", from, " has a gradient for a tensor that stage ", action.stage,
                        " did not keep");
      }
      seeds.edges.push_back(outlet->second.edge);
      seeds.gradients.push_back(parcel.tensors[i].to(outlet->second.device));
    }
    return waybill;
  };
  const Waybill waybill = receive(action.stage + 1);
  flight.count = waybill.count;
  for (size_t i = 0; i < waybill.shortcuts.size(); i += 2) {
    const int from = waybill.shortcuts[i];
    const int to = waybill.shortcuts[i + 1];
    if (to == action.stage) {
      receive(from);
    } else {
      flight.shortcuts.insert(flight.shortcuts.end(), {from, to});
    }
  }
  if (std::exchange(flight.awaits_release, false)) {
    courier.receive(key_of(action.micro_batch, "release", action.stage),
                    "the last stage's forward pass");
  }
  flight.result.offers.clear();
  flight.result.outlets.clear();
  return seeds;
}

void Executor::send_gradients(const Action& action, Flight& flight) {
  const Unintercepted plain;
  const at::Device device = setting_.binding.shards().store().device();
  std::map<int, std::pair<Waybill, Parcel>> by_stage;
  by_stage[action.stage - 1].first = {{}, flight.count, std::move(flight.shortcuts)};
  for (const auto& [root, arrival] : std::exchange(*flight.result.arrivals, {})) {
    if (!arrival.gradient.defined()) continue;
    by_stage[arrival.stage].first.roots.push_back(root);
    by_stage[arrival.stage].second.tensors.push_back(arrival.gradient.to(device).contiguous());
  }
  // The previous stage's message comes last, as it announces the others.
  for (auto& [stage, load] : by_stage) {
    std::vector<int>& shortcuts = by_stage.at(action.stage - 1).first.shortcuts;
    if (stage + 1 < action.stage) shortcuts.insert(shortcuts.end(), {action.stage, stage});
    load.second.text = encode(load.first);
    setting_.mesh.courier().send(
        rank_of(stage, action.micro_batch),
        key_of(action.micro_batch, concat("gradients", action.stage, "/"), stage),
        std::move(load.second));
  }
  if (!flight.halved) flights_.erase({action.micro_batch, action.stage});
}

void Executor::backward(const Action& action, Turn& turn) {
  const FlightKey key{action.micro_batch, action.stage};
  Flight& flight = flights_.at(key);
  const bool second_half = action.kind == Action::Kind::kBackwardWeight;
  Seeds seeds = second_half             ? std::move(flight.rest)
                : is_last(action.stage) ? seed_from_loss(flight, turn)
                                        : receive_gradients(action, flight);
  if (!second_half) terms_since_update_ += flight.count;
  {
    std::optional<PassScope> scaled;
    if (shape_.stages() > 1 && is_installed(Place::kLossScale))
      scaled.emplace(scaled_pass_context(setting_.binding.gradients().loss_scale()));
    if (flight.suspended) resume_backward(flight.suspended);
    // A checkpointed function runs again in backward, and must find the same weights.
    const PassScope stashed(flight.stash);
    flight.halved = action.kind == Action::Kind::kBackwardInput;
    if (flight.halved && may_halve_ && !flight.result.checkpointed) {
      flight.rest = run_input_half(std::move(seeds), Roots::is_inlet);
    } else {
      if (shape_.stages() > 1 && setting_.keeper == nullptr && !flight.stash)
        add_products_in_place(seeds, setting_.binding.gradients());
      run_backward(seeds);
    }
  }
  if (second_half || (action.stage == 0 && !flight.halved)) flights_.erase(key);
}

/// Fences each backward pass's gradients into reduction rounds of their own, so that a rank never
/// waits for a peer to reach a later pass, which might be waiting for this rank.
void Executor::end_joint_turn() {
  const Channel& peers = setting_.mesh.data();
  if (shape_.stages() > 1 && peers.size() > 1)
    peers.sequencer().post({NoteKind::kFence, 0, "a backward pass"});
}

}  // namespace aliquot
