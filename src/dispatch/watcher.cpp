#include "dispatch/watcher.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

#include "dispatch/diversion.h"
#include "params/collectives.h"
#include "precision/scaled_backward.h"

namespace aliquot {
namespace {

namespace autograd = torch::autograd;

std::atomic<Watcher*> the_watcher = nullptr;

/// A template, as torch's releases differ in what `execute` takes.
template <class Execute>
class PassingEngine;

template <class Roots, class Seeds, class... Rest>
class PassingEngine<TensorList (autograd::Engine::*)(Roots, Seeds, bool, bool, bool, Rest...)>
    : public autograd::Engine {
 public:
  TensorList execute(Roots roots, Seeds seeds, bool keep_graph, bool create_graph, bool accumulates,
                     Rest... rest) override {
    const auto run = [&](const TensorList& scaled, bool keep) {
      return real_.execute(roots, TensorList(scaled), keep, create_graph, accumulates, rest...);
    };
    return run_scaled({roots, seeds, keep_graph, accumulates, run});
  }

 protected:
  Engine& real_ = get_default_engine();
};

/// Torch's stack of saved-tensor hooks takes only Python functions, and torch.func refuses to run
/// while it has any. But autograd asks its default engine for the hooks, so this stands in front of
/// that engine and passes all else on.
class HookedEngine final : public PassingEngine<decltype(&autograd::Engine::execute)> {
 public:
  static Engine& get() {
    static auto* const kEngine = new HookedEngine();
    return *kEngine;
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
    if (users) return users;
    if (Diversion* diversion = Diverted::current()) {
      if (SavedHooks own = diversion->hooks()) return own;
    }
    return current_watcher() != nullptr ? current_watcher()->hooks() : nullptr;
  }
};

}  // namespace

void OperatorCall::run() const {
  communicates(role) ? run_collective(*this) : op.redispatchBoxed(keys, &stack);
}

void set_watcher(Watcher& watcher) {
  the_watcher = &watcher;
  watch_saved_tensors();
}

void watch_backward_passes() {
  HookedEngine::get();
  autograd::set_default_engine_stub(&HookedEngine::get);
}

void watch_saved_tensors() {
  watch_backward_passes();
  at::SavedTensorDefaultHooks::lazy_initialize();
}

Watcher* current_watcher() {
  return the_watcher;
}

}  // namespace aliquot
