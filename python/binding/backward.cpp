// Python's backward passes, which do not go through autograd's default engine.
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "binding.h"
#include "internals/nodes.h"
#include "params/scaled_backward.h"

namespace aliquot {
namespace {

using OptionalTensors = std::vector<std::optional<at::Tensor>>;

TensorList as_tensors(const OptionalTensors& given) {
  return c10::fmap(given, [](const auto& each) { return each.value_or(at::Tensor()); });
}

/// Torch's releases differ in whether a Function's object owns its node.
template <class Pointer>
NodePtr owned_node(const Pointer& pointer) {
  if constexpr (requires { pointer.lock(); }) {
    return pointer.lock();
  } else {
    return pointer;
  }
}

/// `root` is a tensor or a GradientEdge.
Edge edge_of(const py::handle& root) {
  if (THPVariable_Check(root.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(root.ptr());
    watch_loss(tensor);
    return torch::autograd::impl::gradient_edge(tensor);
  }
  const py::object node = root.attr("node");
  const auto output = root.attr("output_nr").cast<uint32_t>();
  if (torch::autograd::THPCppFunction_Check(node.ptr())) {
    return {reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata, output};
  }
  if (!py::isinstance(node, py::module_::import("torch._C").attr("_FunctionBase"))) return {};
  return {owned_node(reinterpret_cast<THPFunction*>(node.ptr())->cdata), output};
}

}  // namespace

void bind_backward(py::module_& module) {
  module.def("run_scaled", [](const py::sequence& roots, const OptionalTensors& seeds,
                              bool keep_graph, bool accumulates, const py::function& run) {
    BackwardCall call{{}, as_tensors(seeds), keep_graph, accumulates, nullptr};
    for (const py::handle root : roots) call.roots.push_back(edge_of(root));
    call.run = [&](const TensorList& scaled, bool keep) {
      const py::object results = run(scaled, keep);
      return results.is_none() ? TensorList() : as_tensors(results.cast<OptionalTensors>());
    };
    return run_scaled(call);
  });
}

}  // namespace aliquot
