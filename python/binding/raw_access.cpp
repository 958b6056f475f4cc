// The part of aliquot._engine for code that reaches a tensor with no operator.
#include <torch/csrc/Storage.h>

#include "binding.h"
#include "gradients/layer.h"
#include "init/deferred.h"
#include "params/held_weights.h"
#include "tiles/tiled_tensor.h"

namespace aliquot {
namespace {

/// Why a tensor may have no memory to point to.
enum class Absence : uint8_t { kNone, kWeight, kGradient, kTiled, kDeferred };

/// `is_deferred` waits for a lock, whose holder may be waiting for the GIL.
bool is_put_off(const at::Tensor& tensor) {
  return is_installed(Place::kDeferredInit) && without_gil([&] { return is_deferred(tensor); });
}

Absence absence_of(const at::Tensor& tensor) {
  if (!has_descriptor(tensor)) return is_put_off(tensor) ? Absence::kDeferred : Absence::kNone;
  if (const std::optional<Tag> tag = find_tag(tensor))
    return tag->gradient ? Absence::kGradient
                         : (tag->non_local ? Absence::kNone : Absence::kWeight);
  return is_tiled(tensor) ? Absence::kTiled : Absence::kNone;
}

}  // namespace

void bind_raw_access(py::module_& module) {
  py::enum_<Absence>(module, "Absence")
      .value("WEIGHT", Absence::kWeight)
      .value("GRADIENT", Absence::kGradient)
      .value("TILED", Absence::kTiled)
      .value("DEFERRED", Absence::kDeferred);
  module.def("absence_of", [](const at::Tensor& tensor) {
    const Absence absence = absence_of(tensor);
    return absence == Absence::kNone ? std::nullopt : std::optional(absence);
  });
  module.def("weight_in", [](py::handle storage) -> std::optional<at::Tensor> {
    if (!THPStorage_Check(storage.ptr()) || !has_descriptor(THPStorage_Unpack(storage.ptr())))
      return std::nullopt;
    const at::Tensor bytes = whole_storage(THPStorage_Unpack(storage.ptr()));
    const std::optional<Tag> tag = find_tag(bytes);
    const auto params = tag ? tag->owner.lock() : nullptr;
    if (!tag || !params || absence_of(bytes) != Absence::kWeight) return std::nullopt;
    const at::Tensor& meta = params->weights().local_meta(tag->parameter);
    return view_storage(bytes.storage(), meta.scalar_type(), meta);
  });
  module.def("deferred_in", [](py::handle storage) -> std::optional<at::Tensor> {
    if (!THPStorage_Check(storage.ptr())) return std::nullopt;
    const at::Tensor bytes = whole_storage(THPStorage_Unpack(storage.ptr()));
    return is_put_off(bytes) ? std::optional(bytes) : std::nullopt;
  });
  module.def("is_locked_weight", &is_locked_weight);
  const auto expose = [](const at::Tensor& tensor, bool to_array) {
    using Exposure = EditBuffer::Exposure;
    return expose_weight(tensor, to_array ? Exposure::kArray : Exposure::kPointer);
  };
  module.def("expose_weight", expose, Unlocked());

  module.def("announce_unseen_read", &announce_unseen_read, Unlocked());
  module.def("is_tiled", &is_tiled);
  module.def("untile", &tiles::untile, Unlocked());

  module.def("reduce_gradients_of", &reduce_gradients_of, Unlocked());
  module.def("serve_gradients_before", &serve_gradients_before, Unlocked());
}

}  // namespace aliquot
