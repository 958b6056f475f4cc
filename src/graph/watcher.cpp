#include "graph/watcher.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

namespace aliquot {
namespace {

namespace autograd = torch::autograd;

std::atomic<Watcher*> the_watcher = nullptr;

/// Torch's stack of saved-tensor hooks takes only Python functions, and torch.func refuses to run
/// while it has any. But autograd asks its default engine for the hooks, so this stands in front of
/// that engine and passes all else on.
class HookedEngine final : public autograd::Engine {
 public:
  static Engine& get() {
    static auto* const kEngine = new HookedEngine();
    return *kEngine;
  }

  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    return real_.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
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
    return users ? std::move(users) : current_watcher()->hooks();
  }

 private:
  Engine& real_ = get_default_engine();
};

}  // namespace

void set_watcher(Watcher& watcher) {
  the_watcher = &watcher;
  HookedEngine::get();
  at::SavedTensorDefaultHooks::lazy_initialize();
  autograd::set_default_engine_stub(&HookedEngine::get);
}

Watcher* current_watcher() {
  return the_watcher;
}

}  // namespace aliquot
