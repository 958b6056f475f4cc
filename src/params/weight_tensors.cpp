#include "params/weight_tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {

at::Tensor prepared_meta(const at::Tensor& parameter, at::ScalarType type) {
  at::Tensor meta = view_storage(new_storage(0, parameter.device()), type, parameter);
  if (!parameter.is_non_overlapping_and_dense()) set_contiguous(meta);
  return meta;
}

at::Tensor with_strides_of(const at::Tensor& meta, const at::Tensor& shaped) {
  if (shaped.strides() == meta.strides()) return shaped;
  return at::empty_strided(meta.sizes(), meta.strides(), shaped.options()).copy_(shaped);
}

WeightTensors::WeightTensors(Shards& shards, const std::vector<at::Tensor>& parameters)
    : shards_(shards) {
  entries_.reserve(parameters.size());
  for (const at::Tensor& user : parameters) {
    const auto type = static_cast<at::ScalarType>(placed(count()).type);
    const at::Tensor meta = prepared_meta(user, type);
    Entry entry{user, meta, user, meta};
    if (is_non_local(count())) {
      const at::Tensor like = at::empty(placed(count()).shape, meta.options().device(at::kMeta));
      entry.local_meta = view_storage(new_storage(0, user.device()), type, like);
      entry.local = view_storage(new_storage(0, user.device()), type, like);
      entry.local.set_requires_grad(user.requires_grad());
    }
    entries_.push_back(std::move(entry));
  }
}

at::Tensor WeightTensors::flatten(int parameter, const at::Tensor& shaped) const {
  return flat_view(with_strides_of(local_meta(parameter), shaped), 0, shaped.numel());
}

void WeightTensors::bump_version(int parameter) const {
  increment_version(tensor(parameter));
  if (is_non_local(parameter)) increment_version(user_tensor(parameter));
}

}  // namespace aliquot
