// What the parts of aliquot._engine share.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/runtime.h"

namespace pybind11::detail {

/// Python sees a struct of two members as a tuple.
template <class Struct, class First, class Second>
struct PairCaster {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle source, bool convert) {
    make_caster<std::pair<First, Second>> pair;
    if (!pair.load(source, convert)) return false;
    auto [first, second] = cast_op<std::pair<First, Second>>(pair);
    value = {std::move(first), std::move(second)};
    return true;
  }
  static handle cast(const Struct& source, return_value_policy /*policy*/, handle /*parent*/) {
    const auto& [first, second] = source;
    return pybind11::make_tuple(first, second).release();
  }
};

template <>
struct type_caster<aliquot::NamedTensor>
    : PairCaster<aliquot::NamedTensor, std::string, at::Tensor> {};
template <>
struct type_caster<aliquot::FusedOptimizer::State>
    : PairCaster<aliquot::FusedOptimizer::State, int64_t, std::vector<at::Tensor>> {};

}  // namespace pybind11::detail

namespace aliquot {

namespace py = pybind11;

using Unlocked = py::call_guard<py::gil_scoped_release>;
using RuntimeClass = py::class_<Runtime, std::shared_ptr<Runtime>>;

/// For `def`: calls a method of the part of the Runtime that `part` gives.
template <class Getter, class Part, class Result, class... Arguments>
auto forward_to(Getter part, Result (Part::*method)(Arguments...)) {
  return [=](Runtime& self, Arguments... arguments) {
    return std::invoke(method, (self.*part)(), std::forward<Arguments>(arguments)...);
  };
}

/// For a call whose result must then become Python's objects, which `Unlocked` does not allow.
template <class Body>
auto without_gil(const Body& body) {
  const py::gil_scoped_release unlocked;
  return body();
}

inline std::vector<py::bytes> as_bytes(const std::vector<std::string>& texts) {
  return {texts.begin(), texts.end()};
}

/// Torch leaves a Python exception set even if its caller goes on in another way.
inline void forget_last_error() {
  const py::gil_scoped_acquire locked;
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) throw py::error_already_set();
  PyErr_Clear();
}

void bind_backward(py::module_& module);
void bind_raw_access(py::module_& module);
void bind_regions(py::module_& module);
void bind_options(py::module_& module);
void bind_reports(py::module_& module);
void bind_passes(py::module_& module, RuntimeClass runtime);
void bind_experts(py::module_& module, RuntimeClass runtime);
void bind_optimizers(py::module_& module, RuntimeClass runtime);
void bind_checkpoints(py::module_& module, RuntimeClass runtime);

}  // namespace aliquot
