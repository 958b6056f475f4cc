// aliquot._engine: hands the Runtime to the Python package. Every call that may wait for another
// rank lets go of the GIL.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "binding.h"
#include "dispatch/layer.h"
#include "engine/device.h"
#include "internals/keys.h"
#include "kernels/device.h"
#include "kernels/kernels.h"
#include "memory/resident.h"

namespace aliquot {
namespace {

using namespace py::literals;
using TorchStore = c10::intrusive_ptr<c10d::Store>;

void raise_pending_signals() {
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void bind_errors(py::module_& module) {
  static const py::handle kError =
      py::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  static const py::handle kOptionError =
      py::exception<OptionError>(module, "OptionError",
                                 py::make_tuple(kError, py::handle(PyExc_ValueError)))
          .release();
  py::register_exception_translator([](std::exception_ptr thrown) {  // NOLINT: pybind11's signature
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      // A message may name a file, and a file's name need not be text.
      const py::object text = py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
      const bool option = dynamic_cast<const OptionError*>(&error) != nullptr;
      PyErr_SetObject((option ? kOptionError : kError).ptr(), text.ptr());
    }
  });
}

void bind_settings(py::module_& module) {
  module.def("select_device", &select_device);
  module.def("nearest", &nearest);
  module.def("parse_bytes", &parse_bytes);
  module.def("format_bytes", &format_bytes);

  py::enum_<Algorithm>(module, "Algorithm")
      .value("SGD", Algorithm::kSgd)
      .value("ADAM", Algorithm::kAdam)
      .value("LAMB", Algorithm::kLamb);
  module.def("moment_names", &moment_names);
  py::class_<ParameterGroup>(module, "Settings")
      .def(py::init<>())
      .def_readwrite("algorithm", &ParameterGroup::algorithm)
      .def_readwrite("lr", &ParameterGroup::lr)
      .def_readwrite("weight_decay", &ParameterGroup::weight_decay)
      .def_readwrite("decoupled_weight_decay", &ParameterGroup::decoupled_weight_decay)
      .def_readwrite("maximize", &ParameterGroup::maximize)
      .def_readwrite("momentum", &ParameterGroup::momentum)
      .def_readwrite("dampening", &ParameterGroup::dampening)
      .def_readwrite("nesterov", &ParameterGroup::nesterov)
      .def_readwrite("beta1", &ParameterGroup::beta1)
      .def_readwrite("beta2", &ParameterGroup::beta2)
      .def_readwrite("eps", &ParameterGroup::eps)
      .def_readwrite("amsgrad", &ParameterGroup::amsgrad);
  py::class_<GroupSpec>(module, "GroupSpec")
      .def(py::init<ParameterGroup, std::vector<at::Tensor>>());
  py::class_<OptimizerSpec>(module, "OptimizerSpec")
      .def(py::init<std::string, std::vector<GroupSpec>, std::function<void()>>())
      .def_readwrite("materialization", &OptimizerSpec::materialization)
      .def_readwrite("why_whole", &OptimizerSpec::why_whole);

  py::class_<TensorHints::Layer>(module, "LayerHints")
      .def(py::init<std::string, bool, bool, bool, int64_t, int64_t>());
  py::class_<TensorHints>(module, "TensorHints")
      .def(py::init<decltype(TensorHints::layers), decltype(TensorHints::own_plan),
                    decltype(TensorHints::own_experts)>());
}

void bind_job(py::module_& module) {
  py::class_<Launch>(module, "Launch")
      .def(py::init([] { return read_launch(); }))
      .def_readonly("rank", &Launch::rank)
      .def_readonly("size", &Launch::size);
  const auto open = [](double timeout) {
    return TorchStore::reclaim_copy(open_store(read_launch(), Seconds(timeout)).get());
  };
  module.def("open_store", open, Unlocked());
  const auto connect = [](TorchStore store, int rank, int size, bool local, double timeout) {
    return &Group::connect(to_shared(std::move(store)), rank, size, local, Seconds(timeout));
  };
  py::class_<Group, std::unique_ptr<Group, py::nodelete>>(module, "Group")
      .def_static("connect", connect, py::return_value_policy::reference, Unlocked())
      .def_static("leave_all", &Group::leave_all, Unlocked());
}

py::dict as_dict(const Stats& stats) {
  return py::dict(
      "transport"_a = stats.transport, "hosts"_a = stats.hosts, "memory"_a = stats.memory,
      "predicted"_a = stats.predicted, "predicted_peak_bytes"_a = stats.predicted_peak_bytes,
      "peak_bytes"_a = stats.peak_bytes, "divided_operators"_a = stats.divided_operators,
      "undivided_operators"_a = stats.undivided_operators,
      "peak_tiled_bytes"_a = stats.peak_tiled_bytes,
      "gathering_operators"_a = stats.gathering_operators,
      "peak_activation_bytes"_a = stats.peak_activation_bytes, "plan"_a = stats.plan,
      "data_parallel"_a = stats.data_parallel, "gathered_bytes"_a = stats.gathered_bytes,
      "peak_gathered_bytes"_a = stats.peak_gathered_bytes, "bytes_sent"_a = stats.bytes_sent,
      "bytes_within_host"_a = stats.bytes_within_host,
      "bytes_between_hosts"_a = stats.bytes_between_hosts,
      "bytes_received"_a = stats.bytes_received, "collectives"_a = stats.collectives,
      "disk_bytes_read"_a = stats.disk_bytes_read,
      "disk_bytes_written"_a = stats.disk_bytes_written, "seconds"_a = stats.seconds,
      "steps"_a = stats.steps, "skipped_steps"_a = stats.skipped_steps,
      "loss_scale"_a = stats.loss_scale, "grad_norm"_a = stats.grad_norm,
      "clipped_grad_norm"_a = stats.clipped_grad_norm);
}

std::shared_ptr<Runtime> prepare(
    Group& group, TorchStore store,
    const std::function<c10::intrusive_ptr<c10d::ProcessGroup>(std::vector<int>, double)>&
        device_group,
    const NamedTensors& parameters, const NamedTensors& buffers,
    std::vector<OptimizerSpec> optimizers, const WeightHints& hints,
    const std::optional<TensorHints>& tensor_hints, const std::function<at::Tensor()>& example,
    at::Device device, const std::set<std::string>& packed, const Options& options,
    const OnSharded& on_sharded, Runtime* previous, const std::set<std::string>& without_moments) {
  const py::gil_scoped_release unlocked;
  const auto backend = [&](const std::vector<int>& ranks, Seconds timeout) -> BackendPtr {
    return to_shared(device_group(ranks, timeout.count())->getBackend(device.type()));
  };
  const auto run_example = [&] {
    forget_last_error();
    return example();
  };
  ModelSpec spec{parameters, buffers, std::move(optimizers), hints, {}, nullptr, device, packed};
  spec.without_moments = without_moments;
  if (tensor_hints) spec.tensor_hints = *tensor_hints;
  if (example) spec.example = run_example;
  return prepare_runtime({&group, to_shared(std::move(store)), backend}, spec, options, on_sharded,
                         previous);
}

RuntimeClass bind_runtime(py::module_& module) {
  const auto back_up_buffers = [](Runtime& self, const NamedTensors& buffers) {
    const ShardedModel& model = self.model();
    if (!model.gradients().any_taken()) model.params().buffer_backup().take_at_start(buffers);
  };
  const auto all_gather = [](Runtime& self, const std::string& call, const std::string& own,
                             bool in_step_group) {
    Shards& shards = self.model().shards();
    const Communicator& group = in_step_group ? shards.mesh().step_group() : shards.mesh().job();
    return as_bytes(without_gil([&] { return shards.all_gather_object(group, call, own); }));
  };
  module.attr("OUTSIDE_MODEL") = kOutsideModel;
  module.def("prepare", &prepare);
  return RuntimeClass(module, "Runtime")
      .def("step", &Runtime::step, Unlocked())
      .def("back_up_buffers", back_up_buffers, Unlocked())
      .def("scales_loss", [](Runtime& self) { return self.model().params().traits().loss_scaled; })
      .def("reshaped",
           [](Runtime& self) {
             const Weights& weights = self.model().weights();
             std::vector<std::pair<at::Tensor, std::vector<int64_t>>> found;
             for (int parameter = 0; parameter < weights.count(); ++parameter) {
               if (!weights.is_reshaped(parameter)) continue;
               found.emplace_back(weights.user_tensor(parameter),
                                  weights.user_meta(parameter).sizes().vec());
             }
             return found;
           })
      .def("give_back",
           [](Runtime& self, const at::Tensor& parameter, const at::Tensor& value) {
             refuse_nested_call("giving a parameter back");
             const EngineScope scope;
             self.model().weights().give_back(self.model().table().index_of(parameter), value);
           })
      .def("is_gathered", [](Runtime& self) { return self.model().weights().edits().is_open(); })
      .def("tiles", [](const Runtime& self) { return self.config().tiling; })
      .def("follow_optimizer", &Runtime::follow_optimizer)
      .def("before_clearing_gradients",
           forward_to(&Runtime::passes, &Passes::before_clearing_gradients), Unlocked())
      .def("gradients_cleared", forward_to(&Runtime::passes, &Passes::gradients_cleared),
           Unlocked())
      .def("grad_norm", forward_to(&Runtime::view, &FullView::grad_norm), Unlocked())
      .def("show_gradients", forward_to(&Runtime::view, &FullView::show_gradients), Unlocked())
      .def("full_grad", forward_to(&Runtime::view, &FullView::full_grad), Unlocked())
      .def("full_state_dict", forward_to(&Runtime::view, &FullView::full_state_dict), Unlocked())
      .def("can_hold", &Runtime::can_hold, Unlocked())
      .def("keep_gathered", &Runtime::keep_gathered, Unlocked())
      .def("enter_gathered", forward_to(&Runtime::view, &FullView::enter_gathered), Unlocked())
      .def("leave_gathered", forward_to(&Runtime::view, &FullView::leave_gathered), Unlocked())
      .def("try_to_share_buffers", forward_to(&Runtime::view, &FullView::try_to_share_buffers),
           Unlocked())
      .def("read_optimizer_state", forward_to(&Runtime::view, &FullView::read_optimizer_state),
           Unlocked())
      .def("write_optimizer_state", forward_to(&Runtime::view, &FullView::write_optimizer_state),
           Unlocked())
      .def("all_gather", all_gather)
      .def("owns", &Runtime::owns)
      .def("layout",
           [](const Runtime& self) {
             const RankLayout at = self.layout();
             return py::make_tuple(at.data_rank, at.data_size, at.pipeline_rank, at.pipeline_size,
                                   at.tensor_rank, at.tensor_size, at.context_rank, at.context_size,
                                   at.expert_rank, at.expert_size);
           })
      .def("stats",
           [](Runtime& self) { return as_dict(without_gil([&] { return self.stats(); })); });
}

}  // namespace
}  // namespace aliquot

PYBIND11_MODULE(_engine, module) {
  aliquot::bind_errors(module);
  aliquot::set_interrupt_check(aliquot::raise_pending_signals);
  module.attr("INTERCEPT_KEY") = c10::toString(aliquot::kInterceptKey);
  module.def("intercept_this_thread", &aliquot::intercept_this_thread);
  module.def("built_with_cuda", &aliquot::built_with_cuda);
  module.def("kernels_name", [] {
    const aliquot::Kernels* kernels = aliquot::chosen_kernels();
    return std::string(kernels != nullptr ? kernels->name : "aten");
  });
  module.def("held_before", &aliquot::held_before);
  module.def("resident_bytes", [] { return aliquot::resident_bytes(at::kCPU); });
  aliquot::bind_options(module);
  aliquot::bind_settings(module);
  aliquot::bind_job(module);
  const auto runtime = aliquot::bind_runtime(module);
  aliquot::bind_passes(module, runtime);
  aliquot::bind_experts(module, runtime);
  aliquot::bind_optimizers(module, runtime);
  aliquot::bind_checkpoints(module, runtime);
  aliquot::bind_reports(module);
  aliquot::bind_backward(module);
  aliquot::bind_regions(module);
  aliquot::bind_raw_access(module);
}
