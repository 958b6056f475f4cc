#include "engine/example.h"

#include <set>

#include "activations/manager.h"
#include "init/deferred.h"
#include "internals/keys.h"
#include "internals/tensors.h"
#include "memory/resident.h"
#include "model/agreement.h"
#include "model/sharded_model.h"

namespace aliquot {
namespace {

// What building a model adds beside its tensors: code that is paged in, and each module's objects.
constexpr int64_t kBuildingBytes = 3 * kMiB;
constexpr int64_t kBuildingBytesPerTensor = 3 * kKiB;

}  // namespace

int64_t held_before(const std::vector<at::Tensor>& tensors) {
  const at::Device device = tensors.empty() ? at::kCPU : tensors.front().device();
  trim_heap();
  int64_t bytes = resident_bytes(device);
  if (device.is_cpu()) bytes -= kBuildingBytes + kBuildingBytesPerTensor * std::ssize(tensors);
  std::set<StorageId> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor) || tensor.device() != device || find_tag(tensor) || is_deferred(tensor) ||
        !seen.insert(storage_id(tensor)).second) {
      continue;
    }
    // A micro-batch may be a slice of a whole data set.
    const auto size = static_cast<int64_t>(std::min(tensor.nbytes(), tensor.storage().nbytes()));
    if (size < static_cast<int64_t>(tensor.storage().nbytes())) seen.erase(storage_id(tensor));
    bytes -= device.is_cpu() && size > 0 ? resident_part(tensor.const_data_ptr(), size) : size;
  }
  return bytes;
}

int64_t private_bytes(Shards& shards) {
  const ShardStore& store = shards.store();
  const Footprint held = store.ledger()->held();
  if (!shards.setting().shared_memory) return held.total();
  const bool shared = store.policy().weights == Placement::kSharded && !store.policy().served &&
                      !store.is_offloaded(StateKind::kWeights);
  return held.total() - shards.setting().transport_bytes - (shared ? held[Kind::kWeights] : 0);
}

std::optional<PassProfile> measure_example(Executor& executor, const ModelSpec& model,
                                           const ExampleSpec& example, const Attempt& attempt) {
  ShardedParams& params = executor.setting().params;
  Shards& shards = params.shards();
  const ActivationManager& manager = *executor.setting().manager;
  std::optional<PassProfile> profile;
  std::exception_ptr own;
  // By model: the parameters that have no edit waiting, and must have none afterwards.
  std::vector<std::pair<std::shared_ptr<ShardedParams>, std::vector<int>>> unedited;
  for (const std::shared_ptr<ShardedParams>& each : ShardedParams::all()) {
    each->allow_merging_early(false);
    each->weights().notice_raw_edits();
    std::vector<int>& parameters = unedited.emplace_back(each, std::vector<int>()).second;
    for (int parameter = 0; parameter < each->weights().count(); ++parameter) {
      if (each->weights().edits().find(parameter) == nullptr) parameters.push_back(parameter);
    }
  }
  const auto problem = first_error(shards, kPrepare, [&] {
    try {
      trim_heap();
      const Intercepted users_code;
      const auto loss = [&] {
        at::Tensor value = executor.dry_run({model.example, example.leave}, model.buffers);
        check_loss(value);
        // A pipeline's first stages may be frozen.
        if (params.traits().trained && !value.requires_grad() &&
            executor.setting().plan.stages() == 1) {
          fail<OptionError>(
              "the loss of example= has no gradient, so its backward pass cannot be measured; do "
              "not detach it");
        }
        return value;
      };
      std::vector<at::Tensor> lasting = example.data;
      for (const NamedTensor& buffer : model.buffers) lasting.push_back(buffer.tensor);
      profile = profile_dry_run({params, loss, [&] { return private_bytes(shards); },
                                 manager.swapper.tier(), std::move(lasting), manager.tiler.get(),
                                 attempt.trigger, attempt.limits, attempt.gives_up});
    } catch (...) {
      own = std::current_exception();
      executor.abandon_stages("example= failed");
      throw;
    }
  });
  executor.end_dry_run();
  for (const auto& [each, parameters] : unedited) {
    each->allow_merging_early(true);
    each->weights().notice_raw_edits();
    each->weights().refresh(parameters);
  }
  if (own) std::rethrow_exception(own);
  if (problem) fail("example= failed ", *problem);
  return profile;
}

}  // namespace aliquot
