#include "state_dict/held_values.h"

#include <cstring>

#include "base/transformed.h"
#include "checkpoint/tensor_file.h"
#include "dispatch/layer.h"
#include "init/deferred.h"
#include "internals/keys.h"
#include "params/sharded_params.h"
#include "params/weight_locks.h"

namespace aliquot {
namespace {

/// Those elements alone, where an operator would gather the weight's unit and prefetch the next.
/// Undefined unless `tensor` is a weight that is only in the shards.
at::Tensor from_shards(const at::Tensor& tensor, Range range) {
  const std::optional<Tag> tag = find_tag(tensor);
  if (!tag || tag->gradient || tag->non_local || !tensor.is_contiguous()) return {};
  const std::shared_ptr<ShardedParams> params = tag->owner.lock();
  if (!params || params->weights().local_meta(tag->parameter).dtype() != tensor.dtype()) return {};
  const WeightReadLock lock;
  const Unintercepted plain;
  Residency& residency = params->weights().residency();
  if (!residency.is_sharded(tag->parameter)) return {};
  return residency.read_tile(tag->parameter, range.shifted(tensor.storage_offset())).cpu();
}

}  // namespace

Source source_of_held(const std::string& name, const at::Tensor& tensor) {
  const auto flat = std::make_shared<at::Tensor>();
  const auto read = [tensor, flat](Range range, void* out) {
    if (const at::Tensor part = from_shards(tensor, range); part.defined()) {
      std::memcpy(out, part.const_data_ptr(), part.nbytes());
      return;
    }
    const Intercepted by_operators;
    const at::NoGradGuard no_grad;
    if (!flat->defined()) *flat = value_of(tensor, Tape::Fidelity::kExact).reshape(-1);
    const at::Tensor part = flat->slice(0, range.begin, range.end).to(at::kCPU, false, true);
    announce_unseen_read(part);
    std::memcpy(out, part.const_data_ptr(), part.nbytes());
    if (range.end == flat->numel()) flat->reset();
  };
  return {name, {dtype_name(tensor.scalar_type(), name), tensor.sizes().vec()}, read};
}

void write_held(const NamedTensors& tensors, std::map<std::string, std::string> metadata,
                const Path& path) {
  intercept_this_thread();
  const auto output_of = [](const NamedTensor& each) {
    return Output{source_of_held(each.name, each.tensor), {each.name}, each.tensor.scalar_type()};
  };
  write_tensor_file(transformed(tensors, output_of), std::move(metadata), path);
}

}  // namespace aliquot
