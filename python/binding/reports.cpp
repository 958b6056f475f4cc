// The part of aliquot._engine that plans runs and records them.
#include "binding.h"
#include "engine/recording.h"
#include "plan/questions.h"
#include "plan/transformer.h"

namespace aliquot {
namespace {

/// Parameters, buffers, and the names of packed parameters.
using GivenTensors = std::tuple<NamedTensors, NamedTensors, std::set<std::string>>;
/// In the order of PlannedModel's fields.
using Built = std::tuple<GivenTensors, TensorHints, std::function<at::Tensor()>, int64_t, int64_t,
                         bool, std::optional<GivenTensors>>;
/// In the order of ModelSource's fields.
using GivenModel =
    std::tuple<std::function<Built(const std::string&)>, std::string, std::optional<int64_t>>;

ModelSpec spec_of(const GivenTensors& tensors) {
  const auto& [parameters, buffers, packed] = tensors;
  return {.parameters = parameters, .buffers = buffers, .optimizers = {}, .packed = packed};
}

ModelSource model_source_of(const GivenModel& source) {
  const auto describe = [build = std::get<0>(source)](const std::string& precision) {
    const auto [own, hints, example, weights, elements, runs_reference, theirs] = build(precision);
    PlannedModel model{spec_of(own), weights, elements, runs_reference};
    model.spec.tensor_hints = hints;
    model.spec.example = example;
    if (theirs) model.reference = spec_of(*theirs);
    return model;
  };
  return {describe, std::get<1>(source), std::get<2>(source), forget_last_error};
}

Plan plan_built(const GivenModel& source, const Cluster& cluster, const PlanOptions& options) {
  return plan_model(model_source_of(source), cluster, options);
}

Plan plan_largest_built(const std::function<GivenModel(int64_t)>& of_size, double least_bytes,
                        const Cluster& cluster, const PlanOptions& options) {
  return plan_largest_of(
      {[&](int64_t size) { return model_source_of(of_size(size)); }, least_bytes}, cluster,
      options);
}

}  // namespace

void bind_reports(py::module_& module) {
  py::class_<ReportFiles>(module, "ReportFiles")
      .def(py::init<std::optional<std::string>, std::optional<std::string>>());
  py::class_<Cluster> cluster(module, "Cluster");
  cluster.def(py::init<>())
      .def_readwrite("device", &Cluster::device)
      .def_readwrite("ranks", &Cluster::ranks)
      .def_readwrite("ranks_per_host", &Cluster::ranks_per_host);
  for_each_figure([&](const char* name, auto member) { cluster.def_readwrite(name, member); });
  py::class_<PlanOptions>(module, "PlanOptions")
      .def(py::init<>())
      .def_readwrite("batch", &PlanOptions::batch)
      .def_readwrite("micro_batch", &PlanOptions::micro_batch)
      .def_readwrite("sequence", &PlanOptions::sequence)
      .def_readwrite("precision", &PlanOptions::precision)
      .def_readwrite("optimizer_floats", &PlanOptions::optimizer_floats)
      .def_readwrite("classic", &PlanOptions::classic)
      .def_readwrite("stage", &PlanOptions::stage)
      .def_readwrite("pipeline", &PlanOptions::pipeline)
      .def_readwrite("tensor", &PlanOptions::tensor)
      .def_readwrite("context", &PlanOptions::context)
      .def_readwrite("experts", &PlanOptions::experts)
      .def_readwrite("expert_modules", &PlanOptions::expert_modules)
      .def_readwrite("offload", &PlanOptions::offload)
      .def_readwrite("activations", &PlanOptions::activations)
      .def_readwrite("schedule", &PlanOptions::schedule)
      .def_readwrite("tensor_plan", &PlanOptions::tensor_plan)
      .def_readwrite("offload_dir", &PlanOptions::offload_dir)
      .def_readwrite("fewest", &PlanOptions::fewest)
      .def_readwrite("files", &PlanOptions::files);
  py::class_<Plan>(module, "Plan")
      .def_readonly("text", &Plan::text)
      .def_readonly("json", &Plan::json);
  module.def("plan_built", &plan_built, Unlocked());
  module.def("plan_size", py::overload_cast<int64_t, const Cluster&, const PlanOptions&>(&plan),
             Unlocked());
  module.def("plan_largest", &plan_largest, Unlocked());
  module.def("plan_largest_built", &plan_largest_built, Unlocked());
  module.def("proportions_of", [](int64_t parameters) {
    const Proportions own = proportions_of(parameters);
    return std::tuple(own.width, own.layers, own.heads, own.hidden, own.vocabulary);
  });

  const auto finish = [](Recording& self) {
    return c10::fmap(self.finish(),
                     [](const Peak& p) { return std::tuple(p.bytes, p.by_kind, p.cause); });
  };
  py::class_<Recording>(module, "Recording")
      .def(py::init([](Runtime& runtime, const ReportFiles& files) {
             return without_gil([&] { return std::make_unique<Recording>(runtime, files); });
           }),
           py::keep_alive<1, 2>())
      .def("finish", finish, Unlocked())
      .def("abandon", &Recording::abandon, Unlocked());
}

}  // namespace aliquot
