#include "activations/replay.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <map>

#include "base/error.h"
#include "graph/digest.h"
#include "internals/raw_access.h"
#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

using Steps = std::map<int64_t, std::shared_ptr<Step>>;

/// The steps that recompute `value`. `visit` sees each dropped input, and says if it is in memory.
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

[[noreturn]] void refuse_changed_input(const Step& step) {
  fail("a tensor that ", step.call.name(),
       " read in the forward pass has been modified by an inplace operation since, as "
       "optimizer.step() does to weights, so its result cannot be recomputed; call backward "
       "before changing it, or use activations=\"swap\"");
}

/// One recomputation of a value, with the intermediates that it needs.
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
    return step.call.bind([&](size_t index, const at::Tensor& meta) {
      const Step::Input& input = step.inputs[index];
      const auto bytes = static_cast<int64_t>(meta.storage().nbytes());
      at::Tensor tensor = on_storage(meta, input.value ? storages.at(input.value.get())
                                                       : allocate_storage(bytes, meta.device()));
      if (input.digest.defined() && !input.digest.equal(digest_of(tensor)))
        refuse_changed_input(step);
      if (input.requires_grad) tensor.set_requires_grad(true);
      return tensor;
    });
  }

  void run(const Step& step) {
    torch::jit::Stack stack = arguments_of(step);
    {
      // As the kernel first ran: below autograd but in grad mode, which some kernels ask about.
      const c10::AutoGradMode as_in_forward(true);
      const at::AutoDispatchBelowADInplaceOrView no_graph;
      const HiddenFrom whole(Place::kTiles);
      const TrustedAccess by_the_kernel(stack);
      step.call.replay(stack, step.call.start());
    }
    auto next = step.results.begin();
    for_each_tensor(stack, [&](size_t, const at::Tensor& tensor) {
      const Step::Result* result = next == step.results.end() ? nullptr : &*next++;
      const ValuePtr value = result != nullptr ? result->value.lock() : nullptr;
      if (!value || value->step.get() != &step || value->in_memory()) return;
      if (std::cmp_not_equal(tensor.storage().nbytes(), value->bytes) ||
          tensor.strides() != c10::IntArrayRef(result->strides)) {
        fail(step.call.name(),
             " gave a result of another shape when it was recomputed; keep torch.backends as they "
             "were until after backward, or use activations=\"swap\"");
      }
      if (passing_.contains(value.get())) passing_[value.get()].storage = tensor.storage();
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

std::shared_ptr<Step> record_step(const Call& call, const Operands& operands,
                                  const std::vector<ValuePtr>& values) {
  static int64_t steps = 0;
  std::optional<at::Generator> generator = call.generator();
  // The only repeatable CPU call that takes no generator is attention, which draws nothing there.
  if (generator && generator->device().is_cpu() &&
      !call.op.schema().argumentIndexWithName("generator"))
    generator.reset();
  auto step = std::make_shared<Step>(Step{{call, generator}, steps++});
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [tensor, position, usage, tag] = operands.tensors[i];
    step->inputs.push_back({is_wrapped_number(tensor) ? nullptr : values[i], usage != Usage::kRead,
                            tensor.requires_grad()});
    const ValuePtr& value = step->inputs.back().value;
    // No result depends on the running statistics that a call updates.
    if (value && usage == Usage::kRead && !find_tag(tensor) &&
        !is_written_only_by_operators(tensor.storage())) {
      step->inputs.back().digest = digest_of(tensor);
    }
  }
  return step;
}

c10::Storage recall(const ValuePtr& value, Swapper& swapper, Ledger& account) {
  if (c10::Storage storage = value->in_memory()) return storage;
  return value->step ? Replay(swapper, account).make(value) : swapper.fetch(value);
}

std::vector<ValuePtr> swapped_sources(const ValuePtr& value) {
  std::vector<ValuePtr> sources;
  const auto consider = [&](const ValuePtr& each) {
    if (each && each->allocation && !each->held && !each->in_memory()) sources.push_back(each);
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
