// The part of aliquot._engine that runs the user's loss function.
#include "binding.h"

namespace aliquot {
namespace {

using LossOf = std::function<std::pair<at::Tensor, std::optional<double>>(size_t)>;

StepInput make_step_input(size_t count, const LossOf& loss_of, const std::function<void()>& leave,
                          std::vector<at::Tensor> data,
                          const std::function<NamedTensors()>& buffers) {
  const auto loss = [loss_of](size_t index) {
    auto [value, terms] = loss_of(index);
    return terms ? Loss(std::move(value), *terms) : Loss(std::move(value));
  };
  StepInput input{count, loss, leave, std::move(data), buffers};
  // Autograd keeps its wrapper after the last of Python's hooks has been removed.
  input.is_hooked = [](const at::Tensor& weight) {
    const py::gil_scoped_acquire locked;
    const py::object object = py::cast(weight);
    return py::bool_(object.attr("_backward_hooks")) ||
           py::bool_(object.attr("_post_accumulate_grad_hooks"));
  };
  return input;
}

}  // namespace

void bind_passes(py::module_& module, RuntimeClass runtime) {
  module.attr("CANNOT_SPLIT") = kCannotSplit;
  py::class_<StepInput>(module, "StepInput").def(py::init(&make_step_input));
  py::class_<ExampleSpec>(module, "ExampleSpec")
      .def(py::init<std::function<void()>, std::function<int64_t()>, int64_t,
                    std::vector<at::Tensor>>());
  runtime.def("train_step", forward_to(&Runtime::passes, &Passes::train_step), Unlocked())
      .def("eval_step", forward_to(&Runtime::passes, &Passes::eval_step), Unlocked())
      .def("drain", forward_to(&Runtime::passes, &Passes::drain), Unlocked());
}

}  // namespace aliquot
