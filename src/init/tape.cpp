#include "init/tape.h"

#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <set>

#include "base/error.h"
#include "dispatch/effects.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "memory/buffer.h"

namespace aliquot {
namespace {

/// All that decides how many numbers a call draws.
std::string call_signature(const c10::OperatorHandle& op, Arguments arguments) {
  std::string text = concat(op.operator_name());
  for (const c10::IValue& argument : arguments) {
    if (argument.isScalar()) text += concat(" ", argument);
  }
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    text += concat(" ", tensor.scalar_type(), tensor.sizes(), tensor.strides());
  });
  return text;
}

c10::Storage allocate_like(const c10::Storage& like, bool zeroed) {
  trim_heap_after(static_cast<int64_t>(like.nbytes()));
  const at::Tensor bytes = at::empty({static_cast<int64_t>(like.nbytes())},
                                     at::TensorOptions(at::kByte).device(like.device()));
  return (zeroed ? bytes.zero_() : bytes).storage();
}

/// Whatever modes the caller has set, replayed operators are plain ones.
class ReplayScope {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  Unintercepted plain_;
  NoAutocast no_autocast_;
};

}  // namespace

int Tape::marked_step(const at::Tensor& state) const {
  const auto found = markers_.find(checksum_of(state));
  return found == markers_.end() ? -1 : found->second;
}

int Tape::record(const c10::OperatorHandle& op, Arguments arguments, std::vector<Operand> operands,
                 bool skipped) {
  Step step{
      op, {arguments.begin(), arguments.end()}, std::move(operands), c10::get_default_dtype()};
  auto operand = step.operands.begin();
  replace_tensors(step.arguments, [&](size_t, const at::Tensor& tensor) {
    const Operand& given = *operand++;
    if (given.version.storage >= 0) {
      const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
      return on_storage(tensor, new_storage(bytes, tensor.device()));
    }
    // A copy of a Python number would take part in type promotion as a tensor.
    const bool kept = given.borrowed || is_wrapped_number(tensor);
    return kept ? tensor : tensor.detach().clone();
  });
  const int number = static_cast<int>(steps_.size());
  if (const auto generator = generator_of(op, arguments)) {
    const ReplayScope scope;
    const at::Tensor seen = generator->get_state();
    step.draw = {*generator, seen, marked_step(seen)};
    if (skipped) {
      for_each_tensor(arguments,
                      [&](size_t, const at::Tensor& each) { skipped_draws_ += each.numel(); });
      move_aside(*generator, call_signature(op, arguments));
      markers_[checksum_of(generator->get_state())] = number;
      if (std::find(marked_.begin(), marked_.end(), *generator) == marked_.end()) {
        marked_.push_back(*generator);
      }
    }
  }
  steps_.push_back(std::move(step));
  return number;
}

void Tape::run(Step& step, Live& live) {
  torch::jit::Stack stack = step.arguments;
  auto operand = step.operands.begin();
  replace_tensors(stack, [&](size_t, const at::Tensor& tensor) {
    const auto [version, overwritten, borrowed] = *operand++;
    if (version.storage < 0) return tensor;
    c10::Storage& storage = live[version.storage];
    if (!storage || storage.nbytes() < tensor.storage().nbytes()) {
      storage = allocate_like(tensor.storage(), !overwritten);
    }
    return on_storage(tensor, storage);
  });

  const at::Tensor users_state = step.draw ? step.draw->generator.get_state() : at::Tensor();
  const auto put_back = c10::make_scope_exit([&, dtype = c10::get_default_dtype()] {
    c10::set_default_dtype(dtype);
    if (step.draw) step.draw->generator.set_state(users_state);
  });
  c10::set_default_dtype(step.default_dtype);
  at::Tensor true_start;
  if (step.draw) {
    true_start = step.draw->after < 0 ? step.draw->seen : steps_[step.draw->after].draw->true_end;
    step.draw->generator.set_state(true_start.defined() ? true_start : step.draw->seen);
  }
  try {
    step.op.callBoxed(stack);
  } catch (const c10::Error& error) {
    fail(step.op.operator_name().name,
         ", put off by aliquot.empty_weights(), failed: ", error.what_without_backtrace());
  }
  if (true_start.defined()) step.draw->true_end = step.draw->generator.get_state();

  auto result = step.results.begin();
  for_each_tensor(stack, [&](size_t, const at::Tensor& tensor) {
    if (result == step.results.end() || *result++ < 0) return;
    live[*std::prev(result)] = tensor.storage();
    trim_heap_after(static_cast<int64_t>(tensor.nbytes()));
  });
}

Tape::Live Tape::run_up_to(int last, int kept, Fidelity fidelity) {
  // A step needs only earlier ones, so going backward finds them all.
  std::set<int> needed{last};
  // How many steps are yet to read each storage as each step left it.
  std::map<std::pair<int, int>, int> readers;
  for (auto at = needed.end(); at != needed.begin();) {
    const Step& step = steps_[*--at];
    for (const auto& [version, overwritten, borrowed] : step.operands) {
      if (overwritten || version.step < 0) continue;
      needed.insert(version.step);
      ++readers[{version.storage, version.step}];
    }
    if (fidelity == Fidelity::kExact && step.draw && step.draw->after >= 0 &&
        !steps_[step.draw->after].draw->true_end.defined()) {
      needed.insert(step.draw->after);
    }
  }
  Live live;
  for (const int number : needed) {
    Step& step = steps_[number];
    run(step, live);
    // A storage goes once nothing will read what it holds now, even if it is to be overwritten.
    for (const auto& [version, overwritten, borrowed] : step.operands) {
      if (!overwritten && version.step >= 0) --readers[{version.storage, version.step}];
    }
    std::erase_if(live, [&](const auto& entry) {
      const auto next = readers.upper_bound({entry.first, number});
      if (entry.first == kept && number == last) return false;
      return next == readers.begin() || std::prev(next)->first.first != entry.first ||
             std::prev(next)->second == 0;
    });
  }
  return live;
}

c10::Storage Tape::replay(Version version, const c10::Storage& like, Fidelity fidelity) {
  const ReplayScope scope;
  if (version.step < 0) return allocate_like(like, true);
  c10::Storage storage = run_up_to(version.step, version.storage, fidelity)[version.storage];
  if (!storage || storage.nbytes() != like.nbytes()) {
    fail(steps_[version.step].op.operator_name().name,
         " gave a result of another size when it ran again, so this model cannot be built under "
         "aliquot.empty_weights()");
  }
  return storage;
}

void Tape::catch_up(at::Generator generator) {
  const ReplayScope scope;
  const int step = marked_step(generator.get_state());
  if (step < 0) return;
  if (!steps_[step].draw->true_end.defined()) run_up_to(step, -1, Fidelity::kExact);
  generator.set_state(steps_[step].draw->true_end);
}

void Tape::catch_up(const c10::OperatorHandle& op, Arguments arguments) {
  if (const auto generator = generator_of(op, arguments)) catch_up(*generator);
}

void Tape::catch_up_all() {
  for (const at::Generator& generator : marked_) catch_up(generator);
}

}  // namespace aliquot
