#include "activations/replay.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "activations/digest.h"
#include "activations/raw_access.h"
#include "base/error.h"
#include "dispatch/effects.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

using Steps = std::map<int64_t, std::shared_ptr<Step>>;

bool is_number(const at::Tensor& tensor) {
  return is_wrapped_number(tensor);
}

/// Those that must run to make `value`. `visit` sees each of their inputs, and says if it is there.
template <class Visit>
Steps steps_for(const ValuePtr& value, const Visit& visit) {
  // A step needs only earlier ones, so going backward finds them all.
  Steps steps{{value->step->number, value->step}};
  for (auto at = steps.end(); at != steps.begin();) {
    for (const Step::Input& input : (--at)->second->inputs) {
      if (!input.value || !input.value->step || visit(input.value)) continue;
      steps.emplace(input.value->step->number, input.value->step);
    }
  }
  return steps;
}

/// Null unless the call can be given a CPU generator.
c10::IValue* generator_argument(const Step& step, Arguments arguments) {
  const auto index = step.op.schema().argumentIndexWithName("generator");
  return index && step.generator && step.generator->device().is_cpu() ? &arguments[*index]
                                                                      : nullptr;
}

at::Generator copy_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.clone();
}

[[noreturn]] void refuse_changed_input(const Step& step) {
  fail("a tensor that ", step.op.operator_name().name,
       " read in the forward pass has been modified by an inplace operation since, as "
       "optimizer.step() does to weights, so its result cannot be recomputed; call backward "
       "before changing it, or use activations=\"swap\"");
}

/// Runs it as its kernel was run the first time: below autograd, which some kernels ask about.
void call_again(const Step& step, torch::jit::Stack& stack) {
  const c10::AutoGradMode as_in_forward(true);
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const NoAutocast no_autocast;
  std::optional<at::Generator> shared;
  if (c10::IValue* argument = generator_argument(step, stack)) {
    *argument = step.start->clone();
  } else if (step.generator && !step.generator->device().is_cpu()) {
    shared = step.generator;
  }
  const auto set = [](const Step& from) {
    c10::set_default_dtype(from.default_dtype);
    at::globalContext().setUserEnabledMkldnn(from.mkldnn);
    at::globalContext().setUserEnabledCuDNN(from.cudnn);
  };
  const auto put_back = c10::make_scope_exit(
      [&, now = Step{step.op}, state = shared ? shared->get_state() : at::Tensor()] {
        set(now);
        if (shared) shared->set_state(state);
      });
  set(step);
  if (shared) shared->set_state(step.start->get_state());
  const TrustedAccess by_the_kernel(stack);
  step.op.callBoxed(stack);
}

class Replay {
 public:
  Replay(Swapper& swapper, Ledger& account) : swapper_(swapper), account_(account) {}

  c10::Storage make(const ValuePtr& wanted) {
    ++passing_[wanted.get()].readers;
    Steps steps = steps_for(wanted, [&](const ValuePtr& input) {
      Passing& passing = passing_[input.get()];
      if (passing.readers++ == 0) passing.storage = input->in_memory();
      return static_cast<bool>(passing.storage);
    });
    for (; !steps.empty(); steps.erase(steps.begin())) run(*steps.begin()->second);
    return passing_.at(wanted.get()).storage;
  }

 private:
  /// A value that lasts only until its last reader has run.
  struct Passing {
    c10::Storage storage;
    int readers = 0;
  };

  c10::Storage take(const Step& step, const ValuePtr& value) {
    const auto found = passing_.find(value.get());
    if (found == passing_.end()) {
      c10::Storage storage = swapper_.fetch(value);
      if (!value->stamp.is_current() || std::cmp_less(storage.nbytes(), value->bytes))
        refuse_changed_input(step);
      return storage;
    }
    c10::Storage storage = found->second.storage;
    if (--found->second.readers == 0) passing_.erase(found);
    return storage;
  }

  torch::jit::Stack arguments_of(const Step& step) {
    std::unordered_map<const Value*, c10::Storage> storages;
    for (const Step::Input& input : step.inputs) {
      if (input.value) storages[input.value.get()] = take(step, input.value);
    }
    for (const Step::Input& input : step.inputs) {
      if (!input.value || !input.written) continue;
      c10::Storage& storage = storages.at(input.value.get());
      if (storage.use_count() > 1) storage = whole_storage(storage).clone().storage();
    }
    torch::jit::Stack stack = step.arguments;
    auto next = step.inputs.begin();
    replace_tensors(stack, [&](size_t, const at::Tensor& outline) {
      const Step::Input& input = *next++;
      if (is_number(outline)) return outline;
      at::Tensor tensor =
          on_storage(outline, input.value ? storages.at(input.value.get())
                                          : allocate_storage(input.bytes, outline.device()));
      if (input.digest.defined() && !input.digest.equal(digest_of(tensor)))
        refuse_changed_input(step);
      if (input.requires_grad) tensor.set_requires_grad(true);
      return tensor;
    });
    return stack;
  }

  void run(const Step& step) {
    torch::jit::Stack stack = arguments_of(step);
    call_again(step, stack);
    auto next = step.results.begin();
    for_each_tensor(stack, [&](size_t, const at::Tensor& tensor) {
      const Step::Result* result = next == step.results.end() ? nullptr : &*next++;
      const ValuePtr value = result != nullptr ? result->value.lock() : nullptr;
      if (!value || value->step.get() != &step || value->in_memory()) return;
      if (std::cmp_not_equal(tensor.storage().nbytes(), value->bytes) ||
          tensor.strides() != c10::IntArrayRef(result->strides)) {
        fail(step.op.operator_name().name,
             " gave a result of another shape when it was recomputed; keep torch.backends as they "
             "were until after backward, or use activations=\"swap\"");
      }
      if (const auto found = passing_.find(value.get()); found != passing_.end()) {
        found->second.storage = tensor.storage();
      }
      if (value->block.expired()) return;
      value->hold(tensor.storage(), &account_);
      value->swap = false;
      know_as(value, value->held);
      swapper_.add(value);
    });
  }

  Swapper& swapper_;
  Ledger& account_;
  std::unordered_map<const Value*, Passing> passing_;
};

}  // namespace

std::shared_ptr<Step> record_step(const OperatorCall& call, const Operands& operands,
                                  const std::vector<ValuePtr>& values) {
  static int64_t steps = 0;
  const Arguments arguments = call.arguments();
  auto step = std::make_shared<Step>(Step{call.op, steps++, {arguments.begin(), arguments.end()}});
  replace_tensors(step->arguments, [](size_t, const at::Tensor& tensor) {
    return is_number(tensor) ? tensor : outline_of(tensor);
  });
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [tensor, use] = operands.tensors[i];
    step->inputs.push_back({is_number(tensor) ? nullptr : values[i],
                            static_cast<int64_t>(tensor.storage().nbytes()),
                            use != Operands::Use::kRead, tensor.requires_grad()});
    const ValuePtr& value = step->inputs.back().value;
    // No result depends on the running statistics that a call updates.
    if (value && use == Operands::Use::kRead && !find_tag(tensor) &&
        !is_written_only_by_operators(tensor.storage())) {
      step->inputs.back().digest = digest_of(tensor);
    }
  }
  step->generator = generator_of(call.op, arguments);
  if (step->generator) step->start = copy_of(*step->generator);
  return step;
}

// Another thread may draw from a CPU's generator at any time, so the call draws from the step's
// copy.
void run_recorded(const OperatorCall& call, const Step& step) {
  c10::IValue* argument = generator_argument(step, call.arguments());
  if (argument == nullptr) return call.run();
  const at::Generator own = step.start->clone();
  *argument = own;
  call.run();
  const Unintercepted plain;
  at::Generator shared = *step.generator;
  const std::lock_guard lock(shared.mutex());
  const at::Tensor now = shared.get_state();
  if (now.equal(step.start->get_state())) return shared.set_state(own.get_state());
  // The two have drawn the same numbers, and nothing later may draw them again.
  move_aside(shared, concat(step.number));
}

c10::Storage recall(const ValuePtr& value, Swapper& swapper, Ledger& account) {
  if (c10::Storage storage = value->in_memory()) return storage;
  return value->step ? Replay(swapper, account).make(value) : swapper.fetch(value);
}

std::vector<ValuePtr> swapped_sources(const ValuePtr& value) {
  std::vector<ValuePtr> sources;
  const auto consider = [&](const ValuePtr& each) {
    if (each && each->room && !each->held && !each->in_memory()) sources.push_back(each);
  };
  consider(value);
  if (!value->step || value->in_memory()) return sources;
  const auto is_there = [](const ValuePtr& input) { return static_cast<bool>(input->in_memory()); };
  for (const auto& [number, step] : steps_for(value, is_there)) {
    for (const Step::Input& input : step->inputs) consider(input.value);
  }
  return sources;
}

}  // namespace aliquot
