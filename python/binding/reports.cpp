// The part of aliquot._engine that plans runs and records them.
#include "binding.h"
#include "engine/recording.h"
#include "plan/questions.h"

namespace aliquot {
namespace {

using Built = std::tuple<NamedTensors, NamedTensors, TensorHints, std::function<at::Tensor()>>;

Plan plan_built(const std::function<Built()>& build, const std::string& name,
                std::optional<int64_t> sequence, const Cluster& cluster,
                const PlanOptions& options) {
  const auto describe = [&] {
    const auto [parameters, buffers, hints, example] = build();
    return ModelSpec{parameters, buffers, {}, {}, hints, example};
  };
  return plan_model({describe, name, sequence, forget_last_error}, cluster, options);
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
