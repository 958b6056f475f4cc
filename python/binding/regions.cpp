// Holds the weights of the regions that Python runs; see [Note: regions].
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "binding.h"
#include "params/held_weights.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

/// Adds the tensors that `value` is or holds, in so many levels of lists, tuples and dictionaries.
void collect_tensors(py::handle value, int depth, std::vector<at::Tensor>& found) {
  if (!value) return;
  if (THPVariable_Check(value.ptr())) {
    found.push_back(THPVariable_Unpack(value.ptr()));
  } else if (depth > 0 && (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))) {
    for (const py::handle item : value) collect_tensors(item, depth - 1, found);
  } else if (depth > 0 && PyDict_Check(value.ptr())) {
    for (const auto item : py::reinterpret_borrow<py::dict>(value))
      collect_tensors(item.second, depth - 1, found);
  }
}

std::vector<at::Tensor> hold_among(HeldWeights& region, std::initializer_list<py::handle> values,
                                   HeldWeights::Use use) {
  std::vector<at::Tensor> weights;
  for (const py::handle value : values) collect_tensors(value, 2, weights);
  std::erase_if(weights, [](const at::Tensor& tensor) { return !find_tag(tensor); });
  if (weights.empty()) return weights;
  const py::gil_scoped_release unlocked;
  for (const at::Tensor& weight : weights) region.hold(weight, use);
  return weights;
}

/// Torch's `Function.apply`, which takes keywords in some releases.
PyMethodDef torchs_apply;

PyObject* call_torchs_apply(PyObject* function, PyObject* arguments, PyObject* keywords) {
  if ((torchs_apply.ml_flags & METH_KEYWORDS) == 0)
    return torchs_apply.ml_meth(function, arguments);
  const auto general = reinterpret_cast<void (*)()>(torchs_apply.ml_meth);
  return reinterpret_cast<PyCFunctionWithKeywords>(general)(function, arguments, keywords);
}

PyObject* apply_as_region(PyObject* function, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const std::string name = reinterpret_cast<PyTypeObject*>(function)->tp_name;
  // It only wraps a compiled graph, whose forward and backward each hold what they need.
  if (name == "CompiledFunction") return call_torchs_apply(function, arguments, keywords);
  const auto region = HeldWeights::begin();
  const auto weights = hold_among(*region, {arguments, keywords}, HeldWeights::Use::kUnknown);
  auto result = py::reinterpret_steal<py::object>(call_torchs_apply(function, arguments, keywords));
  if (!result) return nullptr;
  region->release(name);
  std::vector<at::Tensor> results;
  if (!weights.empty()) collect_tensors(result, 1, results);
  const auto has_node = [](const at::Tensor& each) { return each.grad_fn() != nullptr; };
  if (const auto first = std::ranges::find_if(results, has_node); first != results.end())
    hold_in_backward(first->grad_fn(), weights);
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

// A program may have kept `MyFunction.apply`, and the compiler goes by what that attribute is. So
// no attribute changes, only the entry in the table of methods to which they all lead.
void run_functions_as_regions() {
  if (torchs_apply.ml_meth != nullptr) return;
  const py::object bound = py::module_::import("torch._C").attr("_FunctionBase").attr("apply");
  TORCH_INTERNAL_ASSERT(PyCFunction_Check(bound.ptr()));
  PyMethodDef& entry = *reinterpret_cast<PyCFunctionObject*>(bound.ptr())->m_ml;
  TORCH_INTERNAL_ASSERT((entry.ml_flags & METH_VARARGS) != 0);
  torchs_apply = entry;
  const auto without_keywords = [](PyObject* function, PyObject* arguments) {
    return apply_as_region(function, arguments, nullptr);
  };
  entry.ml_meth =
      (entry.ml_flags & METH_KEYWORDS) == 0
          ? +without_keywords
          : reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(apply_as_region));
}

/// The bytes of weights past which a compiled graph is to be divided; 0 if no model gains by that.
int64_t most_region_bytes() {
  int64_t bytes = 0;
  for (const auto& params : ShardedParams::all()) {
    const ShardStore& store = params->shards().store();
    const bool sharded =
        store.policy().gradients != Placement::kWhole && store.layout().ranks() > 1;
    if (sharded || params->weights().residency().is_guarded())
      bytes = std::max(bytes, store.layout().unit_bytes());
  }
  return bytes;
}

}  // namespace

void bind_regions(py::module_& module) {
  using Use = HeldWeights::Use;
  py::enum_<Use>(module, "Use")
      .value("READ", Use::kRead)
      .value("UNKNOWN", Use::kUnknown)
      .value("WRITE", Use::kWrite);
  const auto hold = [](HeldWeights& self, py::handle values, Use use) {
    int64_t bytes = 0;
    for (const at::Tensor& weight : hold_among(self, {values}, use))
      bytes += static_cast<int64_t>(weight.nbytes());
    return bytes;
  };
  py::class_<HeldWeights, std::shared_ptr<HeldWeights>>(module, "Region")
      .def(py::init(&HeldWeights::begin))
      .def("hold", hold)
      .def("release", &HeldWeights::release, Unlocked());
  module.def("run_functions_as_regions", &run_functions_as_regions);
  module.def("most_region_bytes", &most_region_bytes);
}

}  // namespace aliquot
