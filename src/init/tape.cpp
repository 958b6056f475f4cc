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
  const bool gives_number =
      std::ranges::any_of(call.op.schema().returns(), [](const c10::Argument& result) {
        return result.type()->isSubtypeOf(*c10::NumberType::get()) ||
               result.type()->kind() == c10::TypeKind::BoolType;
      });
  Step& step = steps_.emplace_back(Step{std::move(recorded), std::move(operands), gives_number});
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

c10::Storage Tape::first_contents(int storage, const c10::Storage& like) const {
  const auto source = sources_.find(storage);
  return source == sources_.end() ? allocate_like(like, true) : source->second.whole().storage();
}

std::optional<Source> Tape::source_of(Version version, const at::Tensor& like) const {
  std::optional<Source> source;
  if (version.step < 0) {
    if (sources_.contains(version.storage)) source = sources_.at(version.storage);
  } else if (const Step& step = steps_[version.step];
             step.results == std::vector{version.storage} &&
             (step.call.name() == "aten::_to_copy" || step.call.name() == "aten::clone")) {
    const torch::jit::Stack stack = step.call.bind([](size_t, const at::Tensor& x) { return x; });
    source = source_of(step.operands.front().version, stack.front().toTensor());
    if (source && step.call.name() == "aten::_to_copy" && !stack[1].isNone()) {
      source = cast(*source, stack[1].toScalarType());
      source->name += " as " + source->type.dtype;
    }
  }
  const bool same = source && source->type.order.empty() && like.is_contiguous() &&
                    like.storage_offset() == 0 && like.sizes() == source->type.shape &&
                    like.scalar_type() == scalar_type(source->type.dtype, source->name);
  return same ? source : std::nullopt;
}

void Tape::run(int number, Contents& live) {
  Step& step = steps_[number];
  torch::jit::Stack stack = step.call.bind([&](size_t input, const at::Tensor& meta) {
    const Operand& operand = step.operands[input];
    c10::Storage& storage = live[operand.version];
    if (!storage && !operand.overwritten && operand.version.step < 0)
      storage = first_contents(operand.version.storage, meta.storage());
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

  // A quantiser's scratch space is many times its result.
  if (!step.call.name().starts_with("aten::")) trim_heap();
  auto result = step.results.begin();
  for_each_tensor(stack, [&](size_t, const at::Tensor& tensor) {
    if (result == step.results.end() || *result++ < 0) return;
    live[{*std::prev(result), number}] = tensor.storage();
    trim_heap_after(static_cast<int64_t>(tensor.nbytes()));
  });
}

Tape::Contents Tape::run_up_to(const std::vector<Version>& wanted, Fidelity fidelity,
                               Contents live) {
  // A step needs only earlier ones, so going backward finds them all.
  std::set<int> needed;
  // A storage goes once nothing will read what it holds, even if it is to be overwritten.
  std::map<Version, int> last_reader;
  for (const Version& version : wanted) {
    if (version.step >= 0) needed.insert(version.step);
    last_reader[version] = INT_MAX;
  }
  for (auto at = needed.end(); at != needed.begin();) {
    const Step& step = steps_[*--at];
    for (const auto& [version, overwritten, borrowed] : step.operands) {
      if (overwritten || version.storage < 0) continue;
      if (version.step >= 0 && !live.contains(version)) needed.insert(version.step);
      last_reader.emplace(version, *at);
    }
    if (fidelity == Fidelity::kExact && step.draws_after >= 0 && !steps_[step.draws_after].true_end)
      needed.insert(step.draws_after);
  }
  for (const int number : needed) {
    run(number, live);
    std::erase_if(live, [&](const auto& entry) { return last_reader[entry.first] <= number; });
  }
  return live;
}

c10::Storage Tape::replay(Version version, const c10::Storage& like, Fidelity fidelity) {
  const ReplayScope scope;
  if (version.step < 0) return first_contents(version.storage, like);
  if (!spare_.contains(version) || spare_fidelity_ != fidelity) {
    const auto group = joined_.find(version);
    spare_.clear();
    spare_ = run_up_to(group == joined_.end() ? std::vector{version} : group->second, fidelity);
    spare_fidelity_ = fidelity;
  }
  c10::Storage storage = std::move(spare_[version]);
  spare_.erase(version);
  if (!storage || storage.nbytes() != like.nbytes()) {
    fail(steps_[version.step].call.name(),
         " gave a result of another size when it ran again, so this model cannot be built under "
         "aliquot.empty_weights()");
  }
  return storage;
}

Tape::Contents Tape::replay_from(Version origin, c10::Storage contents,
                                 const std::vector<Version>& wanted) {
  const ReplayScope scope;
  return run_up_to(wanted, Fidelity::kQuick, {{origin, std::move(contents)}});
}

bool Tape::follows_from(Version origin, const std::vector<Version>& wanted) const {
  std::set<Version> derived{origin};
  const auto is_derived = [&](const Version& version) { return derived.contains(version); };
  const int last = std::ranges::max(wanted, {}, &Version::step).step;
  for (int number = origin.step + 1; number <= last; ++number) {
    const Step& step = steps_[number];
    if (std::ranges::none_of(step.operands, is_derived, &Operand::version)) continue;
    if (step.gives_number) return false;
    for (const Operand& operand : step.operands) derived.insert({operand.version.storage, number});
    for (const int storage : step.results) derived.insert({storage, number});
  }
  return std::ranges::any_of(wanted, is_derived);
}

void Tape::catch_up(std::optional<at::Generator> generator) {
  if (!generator) return;
  const ReplayScope scope;
  const int step = marked_step(*generator);
  if (step < 0) return;
  if (!steps_[step].true_end) run_up_to({Version{.step = step}}, Fidelity::kExact);
  generator->set_state(steps_[step].true_end->get_state());
}

}  // namespace aliquot
