// include/aliquot/plan.h: describes a torch::nn module to the planner.
#include <torch/nn/module.h>

#include "base/error.h"
#include "plan/questions.h"

namespace aliquot {

Plan plan(const std::function<ModelAndExample()>& build, const Cluster& cluster,
          const PlanOptions& options) {
  const auto describe = [&] {
    const ModelAndExample built = build();
    if (!built.model || !built.example)
      fail<OptionError>("the function that builds the model must give it and its example");
    ModelSpec spec;
    for (const auto& item : built.model->named_parameters()) {
      if (item.value().defined()) spec.parameters.push_back({item.key(), item.value()});
    }
    for (const auto& item : built.model->named_buffers()) {
      if (item.value().defined()) spec.buffers.push_back({item.key(), item.value()});
    }
    spec.example = [built] { return built.example().value; };
    return spec;
  };
  return plan_model({describe, "a module"}, cluster, options);
}

}  // namespace aliquot
