// The executor's messages to the next stage, and its receives that run ahead of their passes.
#include "pipeline/executor.h"

namespace aliquot {

void Executor::start_receive(const Action& action) {
  const Stopwatch watch(setting_.params.shards().times().wait);
  const bool forward = action.kind == Action::Kind::kReceiveActivations;
  const int from = action.stage + (forward ? -1 : 1);
  setting_.mesh.p2p().start_receive(
      forward ? key_of(action.micro_batch, "log", from)
              : key_of(action.micro_batch, concat("gradients", from, "/"), action.stage),
      concat("the ", forward ? "forward" : "backward", " pass of stage ", from));
}

void Executor::send_activations(const Action& action, StageResult& result) {
  ActivationHeader header{std::exchange(result.operator_log, {})};
  P2PMessage message;
  for (auto& [number, bytes] : std::exchange(result.to_push, {})) {
    header.pushed.push_back(number);
    message.tensors.push_back(std::move(bytes));
  }
  message.text = encode(header);
  setting_.mesh.p2p().send_in_order(rank_of(action.stage + 1, action.micro_batch),
                                    key_of(action.micro_batch, "log", action.stage),
                                    std::move(message));
}

OperatorLog Executor::receive_activations(int stage, int64_t micro_batch, const std::string& what,
                                          std::map<int, at::Tensor>& pushed) {
  P2PMessage message = setting_.mesh.p2p().receive(key_of(micro_batch, "log", stage - 1), what);
  auto header = decode<ActivationHeader>(message.text);
  for (size_t i = 0; i < header.pushed.size(); ++i)
    pushed[header.pushed[i]] = std::move(message.tensors[i]);
  return std::move(header.operator_log);
}

void Executor::learn_pushes(const CallState& state) {
  if (setting_.params.device().is_cpu()) return;
  std::vector<std::array<int, 2>> own;
  for (const auto& [stage, numbers] : state.fetched) {
    for (const int number : numbers) own.push_back({stage, number});
  }
  std::map<int, std::set<int>> read;
  for (const auto& [ranks, theirs] : setting_.mesh.job().all_gather_distinct(state.call, own)) {
    for (const auto [stage, number] : theirs) read[stage].insert(number);
  }
  for (int stage = 0; stage < shape_.stages(); ++stage)
    pushes_[{state.training, stage}] = std::move(read[stage]);
}

}  // namespace aliquot
