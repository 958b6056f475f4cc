// What the parts of aliquot._engine share.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/runtime.h"

namespace aliquot {

namespace py = pybind11;

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

inline NamedTensors named(const Named& pairs) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : pairs) tensors.push_back({name, tensor});
  return tensors;
}

/// Torch leaves a Python exception set even if its caller goes on in another way.
inline void forget_last_error() {
  const py::gil_scoped_acquire locked;
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) throw py::error_already_set();
  PyErr_Clear();
}

void bind_backward(py::module_& module);
void bind_options(py::module_& module);
void bind_pictures(py::module_& module);
void bind_tensor(py::module_& module);
void bind_passes(py::module_& module, py::class_<Runtime> runtime);
void bind_optimizers(py::module_& module, py::class_<Runtime> runtime);
void bind_checkpoints(py::module_& module, py::class_<Runtime> runtime);

}  // namespace aliquot
