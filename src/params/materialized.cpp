#include "params/materialized.h"

#include "internals/storage.h"
#include "params/edits.h"

namespace aliquot {

MaterializedWeight::MaterializedWeight(std::weak_ptr<ShardedParams> owner, int parameter,
                                       const at::Tensor& meta, const at::Tensor& whole)
    : owner(std::move(owner)),
      parameter(parameter),
      storage(new_storage(static_cast<int64_t>(meta.nbytes()), meta.device())),
      meta_(meta) {
  const at::Tensor flat = flat_view(with_strides_of(meta, whole), 0, whole.numel());
  Values values{flat};
  if (flat.dtype() != meta.dtype()) {
    values = {flat.new_empty(flat.sizes(), meta.scalar_type()),
              flat.new_empty(flat.sizes(), low_bits_type(format_of(meta.scalar_type())))};
    assign(values, flat);
    original = {values.stored.to(at::kCPU, false, /*copy=*/true), values.low_bits.cpu()};
  }
  buffer.weights.tensor = values.stored;
  hash_ = hash_of(values.stored);
}

void MaterializedWeight::add_low_bits() {
  if (buffer.low_bits.tensor.defined()) return;
  const c10::InferenceMode ordinary(false);
  const at::Device device = meta_.device();
  buffer.low_bits.tensor = original.low_bits.to(device, false, /*copy=*/true);
  carry_low_bits({original.stored.to(device), buffer.low_bits.tensor}, buffer.weights.tensor);
}

std::optional<WholeEdit> MaterializedWeight::edit(const at::Tensor& user) const {
  const bool same_rounding =
      hash_of(flat_view(with_strides_of(meta_, user), 0, user.numel())) == hash_;
  const bool exact = buffer.low_bits.tensor.defined() && lies_in(user, storage) &&
                     user.strides() == meta_.strides();
  if (same_rounding && (!exact || buffer.source() == EditSource::kRounded)) return std::nullopt;
  if (!exact) return WholeEdit{user};
  const at::Tensor master = widen(buffer.values());
  if (same_rounding && master.cpu().equal(widen(original))) return std::nullopt;
  return WholeEdit{master.as_strided(meta_.sizes(), meta_.strides()), buffer.source()};
}

}  // namespace aliquot
