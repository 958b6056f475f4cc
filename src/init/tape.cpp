#include "init/tape.h"

#include <climits>
#include <set>

#include "base/error.h"
#include "graph/move_aside.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "memory/buffer.h"

namespace aliquot {
namespace {

/// All that decides how many numbers a call draws.
std::string call_signature(const Call& call) {
  std::string text = concat(call.op.operator_name());
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isScalar()) text += concat(" ", argument);
  }
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    text += concat(" ", tensor.scalar_type(), tensor.sizes(), tensor.strides());
  });
  return text;
}

c10::Storage allocate_like(const c10::Storage& like, bool zeroed) {
  trim_heap_after(static_cast<int64_t>(like.nbytes()));
  c10::Storage storage = allocate_storage(static_cast<int64_t>(like.nbytes()), like.device());
  if (zeroed) whole_storage(storage).zero_();
  return storage;
}

/// Hides replayed operators from autograd and the layers, whatever modes the caller has set.
class ReplayScope {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  Unintercepted plain_;
};

}  // namespace

int Tape::marked_step(const at::Generator& generator) const {
  const auto found = markers_.find(checksum_of(generator.get_state()));
  return found == markers_.end() ? -1 : found->second;
}

int Tape::record(const Call& call, std::vector<Operand> operands, bool skipped) {
  const auto constant = [&](size_t input, const at::Tensor& tensor) {
    if (operands[input].version.storage >= 0) return at::Tensor();
    return operands[input].borrowed ? tensor : tensor.detach().clone();
  };
  const std::optional<at::Generator> generator = call.generator();
  RecordedCall recorded(call, generator, constant);
  const int number = static_cast<int>(steps_.size());
  Step& step = steps_.emplace_back(Step{std::move(recorded), std::move(operands)});
  if (!generator) return number;

  const ReplayScope scope;
  step.draws_after = marked_step(*generator);
  if (skipped) {
    for (const auto& operand : call.operands()) skipped_draws_ += operand.tensor.numel();
    move_aside(*generator, call_signature(call));
    markers_[checksum_of(generator->get_state())] = number;
    if (std::ranges::find(marked_, *generator) == marked_.end()) marked_.push_back(*generator);
  }
  return number;
}

void Tape::run(int number, Live& live) {
  Step& step = steps_[number];
  torch::jit::Stack stack = step.call.bind([&](size_t input, const at::Tensor& meta) {
    const Operand& operand = step.operands[input];
    c10::Storage& storage = live[operand.version];
    if (!storage || storage.nbytes() < meta.storage().nbytes())
      storage = allocate_like(meta.storage(), !operand.overwritten);
    // If the step does not write the storage, nothing reads this version.
    live[{operand.version.storage, number}] = storage;
    return on_storage(meta, storage);
  });

  const std::optional<at::Generator>& true_start =
      step.draws_after < 0 ? step.call.start() : steps_[step.draws_after].true_end;
  try {
    auto end = step.call.replay(stack, true_start ? true_start : step.call.start());
    if (true_start) step.true_end = std::move(end);
  } catch (const c10::Error& error) {
    fail(step.call.name(),
         ", put off by aliquot.empty_weights(), failed: ", error.what_without_backtrace());
  }

  auto result = step.results.begin();
  for_each_tensor(stack, [&](size_t, const at::Tensor& tensor) {
    if (result == step.results.end() || *result++ < 0) return;
    live[{*std::prev(result), number}] = tensor.storage();
    trim_heap_after(static_cast<int64_t>(tensor.nbytes()));
  });
}

c10::Storage Tape::run_up_to(Version wanted, Fidelity fidelity) {
  // A step needs only earlier ones, so going backward finds them all.
  std::set<int> needed{wanted.step};
  // A storage goes once nothing will read what it holds, even if it is to be overwritten.
  std::map<Version, int> last_reader{{wanted, INT_MAX}};
  for (auto at = needed.end(); at != needed.begin();) {
    const Step& step = steps_[*--at];
    for (const auto& [version, overwritten, borrowed] : step.operands) {
      if (overwritten || version.step < 0) continue;
      needed.insert(version.step);
      last_reader.emplace(version, *at);
    }
    if (fidelity == Fidelity::kExact && step.draws_after >= 0 && !steps_[step.draws_after].true_end)
      needed.insert(step.draws_after);
  }
  Live live;
  for (const int number : needed) {
    run(number, live);
    std::erase_if(live, [&](const auto& entry) { return last_reader[entry.first] <= number; });
  }
  return live[wanted];
}

c10::Storage Tape::replay(Version version, const c10::Storage& like, Fidelity fidelity) {
  const ReplayScope scope;
  if (version.step < 0) return allocate_like(like, true);
  c10::Storage storage = run_up_to(version, fidelity);
  if (!storage || storage.nbytes() != like.nbytes()) {
    fail(steps_[version.step].call.name(),
         " gave a result of another size when it ran again, so this model cannot be built under "
         "aliquot.empty_weights()");
  }
  return storage;
}

void Tape::catch_up(std::optional<at::Generator> generator) {
  if (!generator) return;
  const ReplayScope scope;
  const int step = marked_step(*generator);
  if (step < 0) return;
  if (!steps_[step].true_end) run_up_to({.step = step}, Fidelity::kExact);
  generator->set_state(steps_[step].true_end->get_state());
}

}  // namespace aliquot
