// The part of aliquot._engine that saves, loads and merges, and builds models without memory.
#include <ATen/ops/empty.h>

#include "binding.h"
#include "checkpoint/merge.h"
#include "checkpoint/preemption.h"
#include "init/deferred.h"
#include "init/quantising.h"
#include "internals/keys.h"
#include "state_dict/external.h"
#include "state_dict/held_values.h"
#include "state_dict/initial_weights.h"

namespace aliquot {
namespace {

void bind_state(py::module_& module) {
  py::class_<Document>(module, "Document")
      .def(py::init<std::string, NamedTensors>())
      .def_readonly("json", &Document::json)
      .def_readonly("tensors", &Document::tensors);
  py::class_<OptimizerState>(module, "OptimizerState")
      .def(py::init<OptimizerSpec>())
      .def_readwrite("settings", &OptimizerState::settings)
      .def_readwrite("states", &OptimizerState::states);
  py::class_<BaseHints>(module, "BaseHints")
      .def(py::init<std::string>())
      .def("find", [](BaseHints& self, const std::string& name, const WeightFiles& files,
                      const std::string& key) { self.found.emplace(name, files.tensors.at(key)); })
      .def_readwrite("made", &BaseHints::made)
      .def_readwrite("rebuilt", &BaseHints::rebuilt);
  py::class_<TrainingState>(module, "TrainingState")
      .def(py::init<NamedTensors>())
      .def_readonly("entries", &TrainingState::entries)
      .def_readwrite("modules", &TrainingState::modules)
      .def_readwrite("hub", &TrainingState::hub)
      .def_readwrite("optimizers", &TrainingState::optimizers)
      .def_readwrite("extra", &TrainingState::extra)
      .def_readwrite("random", &TrainingState::random)
      .def_readwrite("base", &TrainingState::base)
      .def_readwrite("problem", &TrainingState::problem)
      .def_readwrite("open", &TrainingState::open);
}

/// `like` has its type, shape and strides. A piece is a file and a range of bytes.
FileTensor file_tensor(const std::string& name, const at::Tensor& like,
                       const std::vector<std::tuple<std::string, int64_t, int64_t>>& pieces) {
  if (!like.is_non_overlapping_and_dense())
    fail("'", name, "' was saved as a view with gaps or repeats, which Aliquot cannot read");
  FileTensor tensor{
      name, dtype_name(like.scalar_type(), name), like.sizes().vec(), {}, memory_order(like)};
  for (const auto& [file, begin, end] : pieces) tensor.pieces.emplace_back(file, Range{begin, end});
  return tensor;
}

at::Tensor meta_of(const std::string& name, const std::string& dtype, const Shape& shape) {
  return at::empty(shape, at::dtype(scalar_type(dtype, name)).device(at::kMeta));
}

void bind_sources(py::module_& module) {
  const auto names = [](const WeightSources& self) {
    return c10::fmap(self.tensors, [](const auto& entry) { return entry.first; });
  };
  const auto meta = [](const WeightSources& self, const std::string& name) {
    const TensorType& type = self.tensors.at(name).type;
    return meta_of(name, type.dtype, type.shape);
  };
  const auto read = [](const WeightSources& self, const std::string& name) {
    return self.tensors.at(name).whole();
  };
  py::class_<WeightSources>(module, "WeightSources")
      .def(py::init<std::string, std::optional<WeightFiles>>())
      .def("names", names)
      .def("meta", meta)
      .def("read", read, Unlocked());
}

void bind_weights(py::module_& module) {
  py::class_<FileTensor>(module, "FileTensor").def(py::init(&file_tensor));
  const auto names = [](const WeightFiles& self) {
    return c10::fmap(self.tensors, [](const auto& entry) { return entry.first; });
  };
  const auto meta = [](const WeightFiles& self, const std::string& name) {
    const FileTensor& tensor = self.tensors.at(name);
    return meta_of(name, tensor.dtype, tensor.shape);
  };
  const auto read = [](const WeightFiles& self, const std::string& name) {
    return source_of(self.tensors.at(name)).whole();
  };
  const auto read_later = [](const WeightFiles& self, const std::string& name) {
    return defer_read(self.tensors.at(name));
  };
  py::class_<WeightFiles>(module, "WeightFiles")
      .def(py::init<std::string>())
      .def(py::init<std::vector<FileTensor>>())
      .def("names", names)
      .def("meta", meta)
      .def("read", read, Unlocked())
      .def("defer", read_later, Unlocked());
  bind_sources(module);
  const auto write = [](const NamedTensors& tensors, std::map<std::string, std::string> metadata,
                        const std::string& path) {
    write_held(tensors, std::move(metadata), path);
  };
  module.def("write_safetensors", write, Unlocked());
  module.def("is_checkpoint", [](const std::string& path) { return is_checkpoint(path); });
  py::class_<WeightHints::Made>(module, "Made")
      .def(py::init<at::Tensor, std::function<at::Tensor()>>());
  py::class_<WeightHints>(module, "WeightHints")
      .def(py::init<NamedTensors>())
      .def_readwrite("renamed", &WeightHints::renamed)
      .def_readwrite("made", &WeightHints::made)
      .def_readwrite("optional", &WeightHints::optional)
      .def_readwrite("as_trained", &WeightHints::as_trained)
      .def_readwrite("spent", &WeightHints::spent)
      .def_readwrite("files", &WeightHints::files);
  module.def("begin_empty_weights", &begin_empty_weights, Unlocked());
  module.def("end_empty_weights", &end_empty_weights, Unlocked());
  module.def("is_deferred", &is_deferred, Unlocked());
  module.def("defer", &defer, Unlocked());
  module.def("call_intercepted", [](const py::function& body) {
    const ForcedKeys keys(local_keys().included_, local_keys().excluded_.remove(kInterceptKey));
    return body();
  });
  module.def("defer_together", &defer_together, Unlocked());
  module.def("can_recompute_from", &can_recompute_from, Unlocked());
  module.def("recompute_from", &recompute_from, Unlocked());
  module.def("make_real", &make_real, Unlocked());
}

void bind_external(py::module_& module, RuntimeClass runtime) {
  using External = ExternalCheckpoint;
  using Names = std::set<std::string>;
  py::class_<External::Trained>(module, "Trained")
      .def(py::init<at::Tensor, int64_t, std::vector<FileTensor>>());
  py::class_<External>(module, "ExternalCheckpoint")
      .def(py::init<std::string>())
      .def_readwrite("entries", &External::entries)
      .def_readwrite("weights", &External::weights)
      .def_readwrite("optimizer", &External::optimizer)
      .def_readwrite("trained", &External::trained)
      .def_readwrite("steps", &External::steps)
      .def_readwrite("skipped_steps", &External::skipped_steps)
      .def_readwrite("loss_scale", &External::loss_scale)
      .def_readwrite("clean_steps", &External::clean_steps)
      .def_readwrite("problem", &External::problem);
  const auto fit = [](Runtime& self, const External& checkpoint, const Names& optional,
                      const Names& open) {
    const EngineScope scope;
    require_fit(self.model(), checkpoint, optional, open);
  };
  const auto load = [](Runtime& self, const External& checkpoint) {
    refuse_nested_call(kLoad);
    self.checkpointer()->wait_for_save();
    const EngineScope scope;
    load_external(self.model(), self.optimizer(), self.policy(), checkpoint);
  };
  runtime.def("require_fit", fit, Unlocked()).def("load_external", load, Unlocked());
}

}  // namespace

// Paths cross as bytes, since a name need not be text.
void bind_checkpoints(py::module_& module, RuntimeClass runtime) {
  bind_state(module);
  bind_weights(module);
  bind_external(module, runtime);
  const auto save = [](Runtime& self, const std::string& folder, const TrainingState& state,
                       std::optional<int64_t> keep, bool background) {
    return py::bytes(without_gil([&] {
      refuse_nested_call(kSave);
      return self.checkpointer()->save(folder, state, {keep, background}).string();
    }));
  };
  const auto load = [](Runtime& self, const std::string& folder, TrainingState state,
                       bool missing_ok,
                       const std::function<std::string(const TrainingState&)>& objection) {
    state.review = [&](const TrainingState& read) {
      if (const std::string why = objection(read); !why.empty()) fail(why);
    };
    refuse_nested_call(kLoad);
    return self.checkpointer()->load(folder, state, missing_ok).has_value();
  };
  runtime.def("save", save)
      .def("load", load, Unlocked())
      .def("wait_for_save", forward_to(&Runtime::checkpointer, &Checkpointer::wait_for_save),
           Unlocked())
      .def("agree_on_signals", &Runtime::agree_on_signals, Unlocked());
  module.def("wait_for_all_saves", &Saving::wait_for_all, Unlocked());
  module.def("exit_if_a_save_failed", &Saving::exit_if_failed, Unlocked());
  module.def("poll_signals", &poll_signals);
  module.def("forget_signals", &forget_signals);
  py::class_<MergeOptions>(module, "MergeOptions")
      .def(py::init<std::string, std::optional<std::string>, bool, OnProgress>());
  module.def("merge", [](const std::string& folder, const MergeOptions& options) {
    return py::bytes(merge(folder, options));
  });
  module.def("merge_external",
             [](const std::string& checkpoint, const WeightFiles& files,
                const std::set<std::string>& trainable, const std::set<std::string>& frozen,
                const MergeOptions& options) {
               return py::bytes(merge_external(checkpoint, files, trainable, frozen, options));
             });
  module.def("verify", [](const std::string& folder, const OnProgress& progress) {
    return py::bytes(verify(folder, progress));
  });
}

}  // namespace aliquot
