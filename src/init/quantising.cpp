#include "init/quantising.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/transformed.h"
#include "checkpoint/tensors.h"
#include "init/deferral.h"
#include "init/deferred.h"
#include "init/held_file.h"
#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {
namespace {

Tape::Version deferred_version(const at::Tensor& tensor) {
  return deferring::find_tracked(tensor)->version;
}

}  // namespace

at::Tensor defer_read(const FileTensor& tensor) {
  deferring::Deferral& state = deferring::deferral();
  const deferring::DeferralLock lock(state.mutex);
  const Unintercepted plain;
  const at::ScalarType type = scalar_type(tensor.dtype, tensor.name);
  const at::Tensor like = at::empty(tensor.shape, at::dtype(type).device(at::kMeta));
  const c10::Storage storage = new_storage(static_cast<int64_t>(like.nbytes()), at::kCPU);
  deferring::Tracked& tracked = deferring::track(storage, -1);
  state.tape.set_source(tracked.version.storage, held_source(tensor));
  deferring::drop_memory(tracked, storage);
  state.activate();
  return view_storage(storage, type, like);
}

std::optional<Source> deferred_source(const at::Tensor& tensor) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  if (!is_deferred(tensor)) return std::nullopt;
  return deferring::deferral().tape.source_of(deferred_version(tensor), tensor);
}

void defer_together(const std::vector<at::Tensor>& tensors) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  std::vector<Tape::Version> versions;
  for (const at::Tensor& tensor : tensors) {
    defer(tensor);
    if (is_deferred(tensor)) versions.push_back(deferred_version(tensor));
  }
  if (versions.size() > 1) deferring::deferral().tape.join(versions);
}

bool can_recompute_from(const at::Tensor& origin, const std::vector<at::Tensor>& results) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  const auto is_computed = [](const at::Tensor& result) {
    return is_deferred(result) && deferred_version(result).step >= 0;
  };
  return is_deferred(origin) && origin.is_non_overlapping_and_dense() &&
         origin.nbytes() == origin.storage().nbytes() && !results.empty() &&
         std::ranges::all_of(results, is_computed) &&
         deferring::deferral().tape.follows_from(deferred_version(origin),
                                                 transformed(results, deferred_version));
}

std::vector<at::Tensor> recompute_from(const at::Tensor& origin, const at::Tensor& value,
                                       const std::vector<at::Tensor>& results) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  TORCH_INTERNAL_ASSERT(is_deferred(origin) && std::ranges::all_of(results, is_deferred));
  const Unintercepted plain;
  c10::Storage contents = allocate_storage(static_cast<int64_t>(origin.nbytes()), origin.device());
  on_storage(origin, contents).copy_(value);
  const Tape::Contents made = deferring::deferral().tape.replay_from(
      deferred_version(origin), std::move(contents), transformed(results, deferred_version));
  return transformed(results, [&](const at::Tensor& result) {
    return on_storage(result, made.at(deferred_version(result)));
  });
}

}  // namespace aliquot
