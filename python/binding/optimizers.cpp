// The part of aliquot._engine that serves optimizers which run their own code.
#include "binding.h"
#include "model/agreement.h"

namespace aliquot {
namespace {

void bind_placeholders(py::module_& module) {
  module.def("placeholder", [](const at::Tensor& meta, at::Device device) {
    const EngineScope scope;
    const c10::Storage storage = new_storage(static_cast<int64_t>(meta.storage().nbytes()), device);
    at::Tensor placeholder = view_storage(storage, meta.scalar_type(), meta);
    lock_storage(storage, kOnAnotherRank);
    return placeholder;
  });
  module.def("release_storage", [](const at::Tensor& tensor) {
    const EngineScope scope;
    move_memory(tensor.storage(), new_storage(0, tensor.device()));
    lock_storage(tensor.storage(), kOnAnotherRank);
  });
  module.def("fill_storage", [](const at::Tensor& tensor, const at::Tensor& bytes) {
    const EngineScope scope;
    const at::Tensor own = bytes.to(tensor.device(), at::kByte, false, /*copy=*/true);
    unlock_storage(tensor.storage());
    move_memory(own.storage(), tensor.storage());
  });
  module.def("copy_storage", [](const at::Tensor& tensor) {
    const EngineScope scope;
    return whole_storage(tensor.storage()).clone();
  });
  module.def("has_views", [](const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    const bool in_python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
    return storage.use_count() > (in_python ? 2U : 1U);
  });
}

void bind_pager(py::module_& module) {
  py::enum_<Paging>(module, "Paging")
      .value("BY_CALL", Paging::kByCall)
      .value("BY_USE", Paging::kByUse);
  py::reinterpret_borrow<py::class_<OptimizerSpec>>(module.attr("OptimizerSpec"))
      .def_readwrite("paging", &OptimizerSpec::paging);
  // These run at every operator, and keep Python's lock: a tier's threads do not need it.
  using InEngine = py::call_guard<EngineScope>;
  const auto add = [](Pager& self, const Pager::Tensors& tensors) {
    self.add(tensors, Kind::kOptimizer);
  };
  py::class_<Pager>(module, "Pager")
      .def_property_readonly("capacity", &Pager::capacity)
      .def("has", &Pager::has)
      .def("add", add, InEngine())
      .def("forget", &Pager::forget, InEngine())
      .def("use", &Pager::use, InEngine())
      .def("pin", &Pager::pin, InEngine())
      .def("settle", &Pager::settle, InEngine())
      .def("copy_to_cpu", &Pager::copy_to_cpu, InEngine());
}

void copy_from_rank_0(Runtime& self, const NamedTensors& tensors,
                      std::vector<std::string> fingerprint) {
  const EngineScope scope;
  Shards& shards = self.model().shards();
  for (const auto& [name, tensor] : tensors) {
    fingerprint.push_back(concat(name, " is ", tensor.scalar_type(), tensor.sizes()));
  }
  require_agreement(shards, kPrepare, fingerprint);
  for (const NamedTensor& each : tensors) copy_buffers_from_rank_0(shards, {each}, kPrepare);
}

}  // namespace

void bind_optimizers(py::module_& module, RuntimeClass runtime) {
  py::enum_<Materialization>(module, "Materialization")
      .value("OWNED", Materialization::kOwned)
      .value("TRACED", Materialization::kTraced)
      .value("WHOLE", Materialization::kWhole);
  module.def("notice", &notice);
  bind_placeholders(module);
  bind_pager(module);

  runtime.def("materialize", &Runtime::materialize, Unlocked())
      .def("write_back", &Runtime::write_back, Unlocked())
      .def("cancel_materialization", forward_to(&Runtime::unfused, &UnfusedOptimizer::cancel))
      .def("count_unfused_state", forward_to(&Runtime::unfused, &UnfusedOptimizer::count_state))
      .def("exchange",
           [](Runtime& self, const std::string& own) {
             return as_bytes(without_gil([&] { return self.unfused()->all_gather(own); }));
           })
      .def("materialized_parameters", [](Runtime& self) { return self.unfused()->materialized(); })
      .def("broadcast_from_owner", &Runtime::broadcast_from_owner, Unlocked())
      .def(
          "pager",
          [](Runtime& self) {
            Pager& pager = self.unfused()->pager();
            return pager.is_on() ? &pager : nullptr;
          },
          py::return_value_policy::reference_internal)
      .def(
          "fused_progress",
          [](Runtime& self, const std::vector<at::Tensor>& parameters) {
            return transformed(self.fused_progress(parameters), [](FusedOptimizer::Progress each) {
              return std::pair(each.step, each.moments);
            });
          },
          Unlocked())
      .def("copy_from_rank_0", &copy_from_rank_0, Unlocked())
      .def("acts_at_steps", [](Runtime& self) {
        return self.config().max_grad_norm || self.config().given.average_every ||
               self.model().params().traits().loss_scaled;
      });
}

}  // namespace aliquot
