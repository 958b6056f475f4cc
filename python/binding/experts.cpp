// What the Python package needs to send a model's calls of its experts through the engine.

#include "binding.h"
#include "experts/parallel.h"

namespace aliquot {

void bind_experts(py::module_& module, RuntimeClass runtime) {
  using Listed = ExpertParallel::ListedPass;
  using RunStacked =
      std::function<at::Tensor(int64_t, int64_t, const TensorList&, const at::Tensor&,
                               const at::Tensor&, const at::Tensor&)>;
  py::class_<ExpertModule>(module, "ExpertModule")
      .def_readonly("name", &ExpertModule::name)
      .def_readonly("count", &ExpertModule::count)
      .def_readonly("children", &ExpertModule::children);
  py::class_<Listed>(module, "ListedPass")
      .def("call", &Listed::call, Unlocked())
      .def("finish", &Listed::finish, Unlocked());
  const auto of = [](Runtime& self) -> ExpertParallel& { return *self.passes().experts(); };
  runtime
      .def("expert_modules",
           [](Runtime& self) {
             std::vector<std::pair<ExpertModule, std::vector<at::Tensor>>> all;
             if (!self.passes().experts()) return all;
             for (const ExpertModule& each : self.passes().experts()->modules()) {
               all.emplace_back(each, transformed(each.parameters, [&](int parameter) {
                                  return self.model().table().tensors[parameter];
                                }));
             }
             return all;
           })
      .def(
          "run_stacked",
          [of](Runtime& self, const std::string& name, const at::Tensor& tokens,
               const at::Tensor& experts, const at::Tensor& weights, const RunStacked& run,
               const std::string& state) {
            return of(self).run_stacked(
                of(self).find(name), {tokens, experts, weights},
                [&](Range some, const TensorList& slices, const auto& rows) {
                  return run(some.begin, some.end, slices, rows.tokens, rows.experts, rows.weights);
                },
                state);
          },
          Unlocked())
      .def("listed_pass",
           [of](Runtime& self, const std::string& name, decltype(ExpertParallel::Listed::run) run,
                decltype(ExpertParallel::Listed::serve) serve) {
             return Listed(self.passes().experts(), of(self).find(name),
                           {std::move(run), std::move(serve)});
           });
}

}  // namespace aliquot
