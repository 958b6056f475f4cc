// What the parts of aliquot._engine share.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/runtime.h"

namespace aliquot {

namespace py = pybind11;

using Unlocked = py::call_guard<py::gil_scoped_release>;
using RuntimeClass = py::class_<Runtime, std::shared_ptr<Runtime>>;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

inline NamedTensors named(const Named& pairs) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : pairs) tensors.push_back({name, tensor});
  return tensors;
}

/// For `def`: calls a method of one of the Runtime's parts, inside an EngineScope.
template <class Part, class Result, class... Arguments>
auto forward_to(Runtime::Scoped<Part> (Runtime::*part)(), Result (Part::*method)(Arguments...)) {
  return [=](Runtime& self, Arguments... arguments) {
    return ((self.*part)().part.*method)(std::forward<Arguments>(arguments)...);
  };
}

/// Gives what `gather`, which runs without the GIL, has from each rank.
inline std::vector<py::bytes> gather_bytes(
    const std::function<std::vector<std::string>()>& gather) {
  const std::vector<std::string> all = [&] {
    const py::gil_scoped_release unlocked;
    return gather();
  }();
  return {all.begin(), all.end()};
}

/// Torch leaves a Python exception set even if its caller goes on in another way.
inline void forget_last_error() {
  const py::gil_scoped_acquire locked;
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) throw py::error_already_set();
  PyErr_Clear();
}

void bind_backward(py::module_& module);
void bind_options(py::module_& module);
void bind_reports(py::module_& module);
void bind_tensor(py::module_& module);
void bind_passes(py::module_& module, RuntimeClass runtime);
void bind_optimizers(py::module_& module, RuntimeClass runtime);
void bind_checkpoints(py::module_& module, RuntimeClass runtime);

}  // namespace aliquot
