#include "dispatch/intercept.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "dispatch/diversion.h"
#include "dispatch/effects.h"
#include "dispatch/observer.h"
#include "dispatch/out_of_memory.h"
#include "dispatch/watcher.h"
#include "init/deferred.h"
#include "params/collectives.h"
#include "params/weight_locks.h"
#include "params/writes.h"
#include "precision/mixing.h"
#include "precision/scaled_backward.h"

namespace aliquot {
namespace {

constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kInterceptKey);

// Operators that have traits are never deregistered, so an address is a safe key. The cache is
// plain data because operators still run after a thread's objects have been destroyed at exit.
OperatorTraits cached_traits(const c10::OperatorHandle& op) {
  struct Entry {
    const c10::OperatorName* name = nullptr;
    OperatorTraits traits;
  };
  thread_local std::array<Entry, 1021> cache;
  Entry& entry = cache.at(reinterpret_cast<uintptr_t>(&op.operator_name()) % cache.size());
  if (entry.name != &op.operator_name())
    entry = {&op.operator_name(), traits_of(op.operator_name().name)};
  return entry.traits;
}

struct Survey {
  std::vector<WeightUse> weights;
  std::vector<WeightUse> gradients;
  size_t written_tensors = 0;
};

/// Finds the arguments whose data the operator needs. A view needs none.
Survey survey(const c10::FunctionSchema& schema, Role role, Arguments arguments) {
  Survey found;
  for_each_tensor(arguments, [&](size_t position, const at::Tensor& tensor) {
    const c10::AliasInfo* alias = schema.arguments()[position].alias_info();
    const bool written = alias != nullptr && alias->isWrite();
    if (alias != nullptr && !written) return;
    found.written_tensors += written ? 1 : 0;
    const auto tag = find_tag(tensor);
    if (written && !tag) StaleAliases::refuse_write(tensor);
    if (auto binding = tag ? tag->owner.lock() : nullptr) {
      if (tag->hollow && !tag->gradient) fail(binding->weights().refusal(tag->parameter));
      const bool changes =
          written || communicates(role) || is_updated_statistic(schema, arguments, position);
      (tag->gradient ? found.gradients : found.weights)
          .push_back({std::move(binding), tag->parameter, tensor, changes});
    }
  });
  return found;
}

/// Zeroing is the one thing that can be done to a gradient's stand-in.
void zero_gradients(const Survey& found, Role role, Arguments arguments) {
  for (const WeightUse& use : found.gradients) {
    if (role != Role::kZero ||
        use.tensor.numel() != use.binding->weights().shown_form(use.parameter).numel()) {
      fail(use.binding->gradients().refusal(use.parameter));
    }
  }
  for (const WeightUse& use : found.gradients) {
    const Unintercepted plain;
    use.binding->gradients().zero(use.parameter, use.tensor);
  }
  for_each_tensor(arguments, [](size_t, const at::Tensor& tensor) {
    const auto tag = find_tag(tensor);
    if (!tag || !tag->gradient) tensor.zero_();
  });
}

class Pins {
 public:
  explicit Pins(const std::vector<WeightUse>& uses) : uses_(uses) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (size_t i = 0; i < pinned_; ++i) uses_[i].binding->weights().unpin(uses_[i].parameter);
  }

  void take() {
    if (!uses_.empty()) lock_.emplace();
    for (; pinned_ < uses_.size(); ++pinned_) {
      uses_[pinned_].binding->weights().pin(uses_[pinned_].parameter);
    }
  }

 private:
  const std::vector<WeightUse>& uses_;
  std::optional<WeightReadLock> lock_;
  size_t pinned_ = 0;
};

void open_drafts(const std::vector<WeightUse>& uses, Role role) {
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  bool first = true;
  for (const WeightUse& use : uses) {
    if (!use.written) continue;
    if (std::exchange(first, false) && !communicates(role))
      use.binding->limit_drafts(use.parameter);
    // Whatever loads weights loads buffers too.
    if (role != Role::kRenormRows && !use.binding->gradients().any_taken())
      use.binding->buffer_backup().distrust();
    use.binding->weights().draft(
        use.parameter, role == Role::kRenormRows ? Weights::Edit::kRows : Weights::Edit::kAny);
    // Its own threads use the memory after the operator has returned.
    if (communicates(role)) use.binding->weights().hold_draft(use.parameter);
  }
}

/// Operators under way on this thread. Those that another one calls have the types that it expects.
thread_local int operator_depth = 0;

/// Autograd's own formulas expect the types that they were given. A checkpoint runs the program
/// again: inside its own node, or under its saved-tensor hooks.
bool is_programs_own_call() {
  if (operator_depth > 0) return false;
  if (!in_backward() || at::GradMode::is_enabled() || at::SavedTensorDefaultHooks::get_hooks())
    return true;
  const auto node = torch::autograd::get_current_node();
  return node && node->name().find("Checkpoint") != std::string::npos;
}

void pass_on(const OperatorCall& call) {
  Watcher* watcher = current_watcher();
  watcher != nullptr ? watcher->run(call) : call.run();
}

void call_with_weights(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack, OperatorTraits traits, const Survey& found) {
  const size_t base = stack.size() - op.schema().arguments().size();
  const auto top = [&] { return Arguments(stack).subspan(base); };
  const auto is_written = [](const WeightUse& use) { return use.written; };
  const bool writes = std::any_of(found.weights.begin(), found.weights.end(), is_written);
  for (const WeightUse& use : found.weights) {
    if (use.written && current_watcher() != nullptr) current_watcher()->before_write(use.tensor);
  }
  if (writes) open_drafts(found.weights, traits.role);
  for (const WeightUse& use : found.weights) {
    if (!writes && use.binding->traits().trained && at::GradMode::is_enabled())
      use.binding->buffer_backup().take();
    if (traits.copies && !use.written) use.binding->weights().note_copied(use.parameter);
  }
  Pins pins(found.weights);
  pins.take();

  if (writes && !communicates(traits.role) &&
      ExactWrite::applies(found.weights, found.written_tensors)) {
    ExactWrite exact(found.weights, top());
    op.callBoxed(stack);
    return exact.finish(top());
  }
  const bool may_cast = found.written_tensors == 0 || traits.mixing == Mixing::kFollowSelf;
  if (traits.overflows_fp16 && may_cast && Binding::any_fp16() && is_programs_own_call())
    widen_fp16(op.schema(), top());
  ++operator_depth;
  const auto leave = c10::make_scope_exit([] { --operator_depth; });
  if (traits.mixing != Mixing::kLeave && may_cast && Binding::any_mixed()) {
    std::optional<at::ScalarType> weight;
    if (!found.weights.empty()) weight = found.weights.front().tensor.scalar_type();
    unify_types(traits.mixing, top(), weight);
  }
  // What the renormalisation does inside is not a second edit.
  std::optional<Unintercepted> plain;
  if (traits.role == Role::kRenormRows) plain.emplace();
  OperatorCall call{op, keys & kBelow, stack, traits.role};
  if (!found.weights.empty()) {
    call.binding = found.weights.front().binding.get();
    call.parameter = found.weights.front().parameter;
  }
  pass_on(call);
  for (const WeightUse& use : found.weights) {
    if (use.written) use.binding->weights().find_draft(use.parameter)->rest = {};
  }
}

void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OperatorTraits traits = cached_traits(op);
  const Arguments arguments = Arguments(*stack).last(op.schema().arguments().size());
  const OperatorCall call{op, keys & kBelow, *stack, traits.role};
  if (is_diverted(call)) return;
  if (intercept_deferred(op, traits.role, *stack)) return;
  if (communicates(traits.role)) announce_collective(call);
  if (!Binding::any()) return call.run();
  if (traits.role == Role::kNoData) return pass_on(call);
  if (traits.role == Role::kSeed) {
    const at::Tensor loss = arguments.front().toTensor();
    call.run();
    return watch_loss(loss);
  }

  const Survey found = survey(op.schema(), traits.role, arguments);
  if (!found.gradients.empty()) {
    zero_gradients(found, traits.role, arguments);
    // zero_ returns its one argument, and _foreach_zero_ nothing.
    if (op.schema().returns().empty()) stack->pop_back();
    return;
  }
  const WeightUse* first = found.weights.empty() ? nullptr : &found.weights.front();
  const Observed observed(op.operator_name().name,
                          first != nullptr ? first->binding.get() : nullptr,
                          first != nullptr ? first->parameter : -1);
  call_with_weights(op, keys, *stack, traits, found);
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  try {
    dispatch(op, keys, stack);
  } catch (const c10::OutOfMemoryError&) {
    note_out_of_memory();
    throw;
  }
  if (Binding::any_loss_scaled())
    note_results(Arguments(*stack).last(op.schema().returns().size()));
}

}  // namespace

void intercept_this_thread() {
  static const torch::Library* const kLibrary = [] {
    auto* library =
        new torch::Library(torch::Library::IMPL, "_", kInterceptKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return library;
  }();
  (void)kLibrary;
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
}

}  // namespace aliquot
