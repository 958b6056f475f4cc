#include "pipeline/rng_handoff.h"

#include <ATen/Context.h>

#include "internals/keys.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

std::string state_as_text(const at::Generator& generator) {
  const Unintercepted plain;
  return bytes_as_text(generator.get_state());
}

}  // namespace

RngHandoff::GeneratorState& RngHandoff::state_of(const at::Generator& generator) {
  return states_.try_emplace(generator_id(generator), GeneratorState{generator}).first->second;
}

void RngHandoff::skip(at::Generator generator, const OperatorRecord& record) {
  GeneratorState& state = state_of(generator);
  state.apart = state.apart || (record.random_start != 0 &&
                                record.random_start != checksum(state_as_text(generator)));
  if (!state.apart && !record.random.empty()) generator.set_state(tensor_of(record.random));
}

void RngHandoff::before(const at::Generator& generator, OperatorRecord& record) {
  const GeneratorState& state = state_of(generator);
  if (state.apart) {
    refuse_to_split(
        "two stages draw from one torch.Generator that outlasts a micro-batch; seed it in "
        "loss_fn, give each layer its own, or use torch's default one");
  }
  if (!state.last_own && generator != at::globalContext().defaultGenerator(generator.device())) {
    record.random_start = checksum(state_as_text(generator));
  }
}

void RngHandoff::after(const at::Generator& generator, OperatorRecord& record,
                       std::vector<OperatorRecord>& stage_log) {
  if (const auto last = std::exchange(state_of(generator).last_own, stage_log.size()))
    stage_log[*last].random = {};
  record.random = state_as_text(generator);
}

}  // namespace aliquot
