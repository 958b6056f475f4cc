// A stage's run: which stage has each tensor, and how it gets to the others.
#include "base/transformed.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "pipeline/stage_run.h"
#include "tensor/parallel.h"
#include "tiles/local_tensor.h"

namespace aliquot {

void StageRun::fetch(const at::Tensor& tensor, const std::string& reader) {
  StorageRecord* stored = record_of(tensor);
  if (stored == nullptr) return;
  stored->read_here = true;
  if (stored->buffer ? stored->writer < 0 || stored->writer == setting_.stage : !stored->absent)
    return;
  if (stored->buffer || stored->run != setting_.run) {
    refuse_to_split(reader, " in stage ", setting_.stage, " reads ",
                    stored->buffer ? "a buffer or other lasting tensor that stage "
                                   : "a tensor kept from an earlier pass, which stage ",
                    stored->writer, " wrote; choose cuts= that leave both in one stage");
  }
  const Unintercepted plain;
  const c10::Storage& storage = tensor.storage();
  const std::vector<SharedStorage>& shared = result_.operator_log[stored->writer].shared;
  if (const auto found = std::ranges::find(shared, stored->number, &SharedStorage::number);
      found != shared.end()) {
    const auto& [number, local, split] = *found;
    const at::Tensor part =
        receive(*stored, local.bytes(), reader).view(local.type).view(local.sizes);
    tiles::take_elements(storage, tiles::from_local(setting_.workspace, part, split));
    stored->absent = false;
    return;
  }
  const at::Tensor bytes = receive(*stored, static_cast<int64_t>(storage.nbytes()), reader);
  unlock_storage(storage);
  if (storage.data() == nullptr) {
    move_memory(bytes.to(storage.device()).storage(), storage);
  } else {
    whole_storage(storage).copy_(bytes);
  }
  stored->absent = false;
}

at::Tensor StageRun::receive(const StorageRecord& stored, int64_t size, const std::string& reader) {
  if (stored.writer + 1 == setting_.stage && setting_.pushed != nullptr) {
    result_.fetched.insert(stored.number);
    const auto pushed = setting_.pushed->extract(stored.number);
    if (pushed && pushed.mapped().numel() == size) return pushed.mapped();
  }
  at::Tensor bytes = whole_storage(allocate_storage(size, setting_.params.device()));
  const Stopwatch watch(setting_.params.shards().times().wait);
  if (!setting_.p2p.get(setting_.ranks[stored.writer],
                        concat(setting_.key, "/", stored.writer, "/", stored.number), bytes,
                        concat("a tensor of stage ", stored.writer))) {
    refuse_to_split(
        reader, " in stage ", setting_.stage, " reads a tensor that stage ", stored.writer,
        " has split among its tensor-parallel ranks, and the example's did not; pass an "
        "example= that takes this way through the model");
  }
  return bytes;
}

void StageRun::digest_inputs(const ProgramCall& called, int reader) {
  if (setting_.given == nullptr) return;
  for (const auto& [tensor, written] : called.operands) {
    ++operands_seen_;
    const bool* uninitialised = common_.lookup(tensor);
    // Python scalars are covered by the operator's signature.
    if (written || !is_plain(tensor) || find_tag(tensor) || is_split(tensor) ||
        is_wrapped_number(tensor) || record_of(tensor) != nullptr ||
        (uninitialised != nullptr && *uninitialised)) {
      continue;
    }
    const int64_t version = tensor.is_inference() ? -1 : tensor._version();
    at::Tensor& digest = digests_[{WeakTensor(tensor.getIntrusivePtr()), version}];
    if (!digest.defined()) digest = digest_of(tensor);
    const int floating = c10::isIntegralType(tensor.scalar_type(), true) ? 0 : 1;
    DigestSum& sum = (*setting_.given)[{setting_.stage, reader, floating}];
    sum.add(digest, checksum(setting_.key) + operands_seen_);
  }
}

StorageRecord& StageRun::claim(const at::Tensor& tensor, int stage) {
  StorageRecord& stored = setting_.storage_records.add(tensor.storage());
  if (std::exchange(stored.run, setting_.run) != setting_.run) {
    stored.number = static_cast<int>(storages_.size());
    storages_.push_back(tensor.storage().getWeakStorageImpl());
  }
  stored.writer = stage;
  return stored;
}

StorageRecord& StageRun::claim_written(const at::Tensor& tensor, int stage) {
  const bool state =
      record_of(tensor) == nullptr && !common_.contains(tensor) && !is_in_batch(tensor);
  StorageRecord& stored = claim(tensor, stage);
  stored.buffer = stored.buffer || state;
  bases_.add(base_of(tensor));
  return stored;
}

/// A view that autograd does not follow may yet be given a history, as a custom Function's is.
void StageRun::number_views(const Call& call) {
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (claimed(result) == nullptr) return;
    if (!result.is_view() || !c10::GradMode::is_enabled()) bases_.add(result);
  });
}

int StageRun::owner_of(int base, const WeakStorage& storage) {
  int stage = 0;
  while (stage < setting_.stage && base >= result_.operator_log[stage].bases) ++stage;
  const StorageRecord* stored = claimed(storage);
  return stored != nullptr ? std::max(stage, stored->writer) : stage;
}

void StageRun::end_stage() {
  const int stage = setting_.stage;
  const auto is_own = [&](const auto& storage) {
    const StorageRecord* stored = claimed(storage);
    return stored != nullptr && stored->writer == stage && !stored->buffer;
  };
  const bool gathers = setting_.plan.ends[stage].gathers && setting_.arrangement.grid.tensor > 1;
  // Of tiled tensors, only those that the program holds are worth computing for later stages.
  std::map<StorageId, at::Tensor> held;
  bases_.for_each_alive([&](const at::Tensor& base) {
    if (!is_own(base)) return;
    if (gathers) make_whole(base);
    if (is_tiled(base)) held.emplace(storage_id(base), base);
    if (setting_.given == nullptr && base.requires_grad()) result_.outputs.push_back(base);
  });
  const Unintercepted plain;
  const at::Device device = setting_.params.device();
  for (int number = 0; number < std::ssize(storages_); ++number) {
    const c10::Storage storage(storages_[number].lock());
    if (!storage || !is_own(storage)) continue;
    at::Tensor bytes = whole_storage(storage);
    if (const auto tiled = held.find(storage_id(storage)); tiled != held.end()) {
      const at::Tensor all = tiles::storage_as_tensor(tiled->second);
      const Split split = tiles::split_of(all);
      const at::Tensor part = tiles::to_local(setting_.workspace, all, split);
      result_.operator_log.back().shared.push_back({number, header_of(part), split});
      bytes = flat_bytes(part);
    }
    if (is_split(bytes) || is_tiled(bytes)) continue;
    result_.exposed_bytes += bytes.numel();
    if (!setting_.exposes) continue;
    const at::Tensor there = bytes.to(device);
    result_.exposed.push_back(
        setting_.p2p.expose(concat(setting_.key, "/", stage, "/", number), there));
    if (setting_.to_push.contains(number)) result_.to_push[number] = there;
  }
  result_.operator_log.back().bases = bases_.count();
  result_.outlets = bases_.outlets(stage, std::bind_front(&StageRun::owner_of, this));
  bases_.seal(transformed(result_.outlets, [](auto& entry) { return &entry.second.edge; }));
  phase_ = Phase::kEnded;
}

}  // namespace aliquot
