#include "internals/engine.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

namespace aliquot {
namespace {

namespace autograd = torch::autograd;

std::atomic<SavedHooks (*)()> make_saved_hooks = nullptr;
std::atomic<TensorList (*)(const BackwardCall&)> backward_wrapper = nullptr;

/// Stands in front of the default engine, which autograd also asks for saved-tensor hooks. A
/// template, as torch's releases differ in what `execute` takes.
template <class Execute = decltype(&autograd::Engine::execute)>
class HookedEngine;

template <class Roots, class Seeds, class... Rest>
class HookedEngine<TensorList (autograd::Engine::*)(Roots, Seeds, bool, bool, bool, Rest...)> final
    : public autograd::Engine {
 public:
  TensorList execute(Roots roots, Seeds seeds, bool keep_graph, bool create_graph, bool accumulates,
                     Rest... rest) override {
    const auto run = [&](const TensorList& scaled, bool keep) {
      return real_.execute(roots, TensorList(scaled), keep, create_graph, accumulates, rest...);
    };
    const auto wrapper = backward_wrapper.load();
    return wrapper != nullptr ? wrapper({roots, seeds, keep_graph, accumulates, run})
                              : run(seeds, keep_graph);
  }

  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_.make_anomaly_metadata();
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<autograd::NodeCreationHook>> get_node_creation_hooks() override {
    return real_.get_node_creation_hooks();
  }
#endif

  SavedHooks get_default_saved_variable_hooks() override {
    SavedHooks users = real_.get_default_saved_variable_hooks();
    const auto make = make_saved_hooks.load();
    return users || make == nullptr ? std::move(users) : make();
  }

 private:
  Engine& real_ = get_default_engine();
};

void hook_the_engine() {
  static auto* const kEngine = new HookedEngine<>();
  autograd::set_default_engine_stub([]() -> autograd::Engine& { return *kEngine; });
}

}  // namespace

void set_default_saved_hooks(SavedHooks (*make)()) {
  make_saved_hooks = make;
  hook_the_engine();
  at::SavedTensorDefaultHooks::lazy_initialize();
}

void wrap_backward_passes(TensorList (*run)(const BackwardCall& call)) {
  backward_wrapper = run;
  hook_the_engine();
}

void run_backward(const Seeds& seeds, bool keep_graph) {
  if (seeds.edges.empty()) return;
  autograd::Engine::get_default_engine().execute(seeds.edges, seeds.gradients, keep_graph, false,
                                                 true);
}

}  // namespace aliquot
