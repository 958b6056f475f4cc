// The part of aliquot._engine that runs the user's loss function.
#include "binding.h"

namespace aliquot {
namespace {

using LossOf = std::function<std::pair<at::Tensor, std::optional<double>>(size_t)>;
using Buffers = std::function<Named()>;

StepInput make_work(size_t count, const LossOf& loss_of, const std::function<void()>& leave,
                    std::vector<at::Tensor> data, const Buffers& buffers) {
  const auto loss = [loss_of](size_t index) {
    auto [value, terms] = loss_of(index);
    return terms ? Loss(std::move(value), *terms) : Loss(std::move(value));
  };
  StepInput input{count, loss, leave, std::move(data), [buffers] { return named(buffers()); }};
  // Autograd keeps its wrapper after the last of Python's hooks has been removed.
  input.is_hooked = [](const at::Tensor& weight) {
    const py::gil_scoped_acquire locked;
    const py::object object = py::cast(weight);
    return py::bool_(object.attr("_backward_hooks")) ||
           py::bool_(object.attr("_post_accumulate_grad_hooks"));
  };
  return input;
}

ExampleSpec make_example(const std::function<at::Tensor()>& loss,
                         const std::function<void()>& leave, const Named& buffers,
                         const std::function<int64_t()>& output_bytes, int64_t held,
                         const std::vector<at::Tensor>& data) {
  const auto run = [loss] {
    forget_last_error();
    return Loss(loss());
  };
  return {{run, leave}, named(buffers), output_bytes, held, data};
}

}  // namespace

void bind_passes(py::module_& module, RuntimeClass runtime) {
  module.attr("CANNOT_SPLIT") = kCannotSplit;
  py::class_<StepInput>(module, "Work").def(py::init(&make_work));
  py::class_<ExampleSpec>(module, "ExampleSpec").def(py::init(&make_example));
  using Stepper = const std::function<void()>&;
  const auto train = [](Runtime& self, const StepInput& input, Stepper step) {
    return self.passes().train_step(input, step);
  };
  const auto evaluate = [](Runtime& self, const StepInput& input) {
    return self.passes().eval_step(input);
  };
  const auto drain = [](Runtime& self, Stepper step, const std::string& call) {
    self.passes().drain(step, call);
  };
  runtime.def("train_step", train, Unlocked())
      .def("eval_step", evaluate, Unlocked())
      .def("drain", drain, Unlocked());
}

}  // namespace aliquot
