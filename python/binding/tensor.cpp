// The part of aliquot._engine that describes a model's layers for tensor parallelism.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "tensor/plan.h"

namespace aliquot {

namespace py = pybind11;

void bind_tensor(py::module_& module) {
  py::class_<TensorHints>(module, "TensorHints")
      .def(py::init<>())
      .def(
          "add_layer",
          [](TensorHints& self, const std::string& name, bool transposed, bool embedding,
             bool vocabulary, int64_t heads, int64_t key_value_heads) {
            self.layers.push_back(
                {name, transposed, embedding, vocabulary, heads, key_value_heads});
          },
          py::arg("name"), py::arg("transposed"), py::arg("embedding"), py::arg("vocabulary"),
          py::arg("heads"), py::arg("key_value_heads"))
      .def_readwrite("own_plan", &TensorHints::own_plan);
}

}  // namespace aliquot
