// A stage's run: which stage has each tensor, and how it gets to the others.
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "pipeline/stage_run.h"
#include "tensor/parallel.h"

namespace aliquot {

void StageRun::fetch(const at::Tensor& tensor, const std::string& reader) {
  Marks::Mark* mark = setting_.marks.find(storage_id(tensor));
  if (mark == nullptr) return;
  mark->read_here = true;
  if (mark->buffer ? mark->writer < 0 || mark->writer == setting_.stage : !mark->absent) return;
  if (mark->buffer || mark->run != run_) {
    refuse_to_split(reader, " in stage ", setting_.stage, " reads ",
                    mark->buffer ? "a buffer or other lasting tensor that stage "
                                 : "a tensor kept from an earlier pass, which stage ",
                    mark->writer, " wrote; choose cuts= that leave both in one stage");
  }
  const Unintercepted plain;
  const c10::Storage& storage = tensor.storage();
  const at::Tensor bytes = whole_storage(allocate_storage(
      static_cast<int64_t>(storage.nbytes()), setting_.binding.shards().store().device()));
  const Stopwatch watch(setting_.binding.shards().times().wait);
  if (!setting_.courier.fetch(setting_.ranks[mark->writer],
                              concat(setting_.key, "/", mark->writer, "/", mark->number), bytes,
                              concat("a tensor of stage ", mark->writer))) {
    refuse_to_split(
        reader, " in stage ", setting_.stage, " reads a tensor that stage ", mark->writer,
        " has split among its tensor-parallel ranks, and the example's did not; pass an "
        "example= that takes this way through the model");
  }
  unlock_storage(storage);
  if (storage.data() == nullptr) {
    move_memory(bytes.to(storage.device()).storage(), storage);
  } else {
    whole_storage(storage).copy_(bytes);
  }
  mark->absent = false;
}

void StageRun::note_given(const ProgramCall& called, int reader) {
  if (setting_.given == nullptr) return;
  for (const auto& [tensor, written] : called.operands) {
    ++operands_seen_;
    // Python scalars are covered by the operator's signature.
    if (written || !is_plain(tensor) || find_tag(tensor) || is_split(tensor) ||
        is_wrapped_number(tensor) || setting_.marks.find(storage_id(tensor)) != nullptr ||
        uninitialised_.contains(storage_id(tensor))) {
      continue;
    }
    const int64_t version = tensor.is_inference() ? -1 : tensor._version();
    KnownDigest& known =
        digests_
            .try_emplace(
                tensor_id(tensor),
                KnownDigest{decltype(KnownDigest::tensor)(tensor.getIntrusivePtr()), 0, {}})
            .first->second;
    if (!known.digest.defined() || known.version != version) known.digest = digest_of(tensor);
    known.version = version;
    setting_.given->add(setting_.stage, reader, known.digest,
                        !c10::isIntegralType(tensor.scalar_type(), true),
                        checksum(setting_.key) + operands_seen_);
  }
}

Marks::Mark& StageRun::claim(const at::Tensor& tensor, int stage) {
  Marks::Mark& mark = setting_.marks.add(tensor.storage());
  if (mark.run != run_) {
    mark.run = run_;
    mark.number = static_cast<int>(storages_.size());
    storages_.push_back(storage_id(tensor));
  }
  mark.writer = stage;
  return mark;
}

Marks::Mark& StageRun::claim_written(const at::Tensor& tensor, int stage) {
  const bool state = setting_.marks.find(storage_id(tensor)) == nullptr &&
                     !common_.contains(storage_id(tensor)) && !is_in_batch(tensor);
  Marks::Mark& mark = claim(tensor, stage);
  mark.buffer = mark.buffer || state;
  roots_.add(root_of(tensor));
  return mark;
}

/// A view that autograd does not follow may yet be given a history, as a custom Function's is.
void StageRun::number_views(const Call& call) {
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    const Marks::Mark* mark = setting_.marks.find(storage_id(result));
    if (mark == nullptr || mark->run != run_) return;
    if (!result.is_view() || !c10::GradMode::is_enabled()) roots_.add(result);
  });
}

int StageRun::owner_of(int root, StorageId storage) {
  int stage = 0;
  while (stage < setting_.stage && root >= result_.transcript[stage].roots) ++stage;
  const Marks::Mark* mark = setting_.marks.find(storage);
  return mark != nullptr && mark->run == run_ ? std::max(stage, mark->writer) : stage;
}

void StageRun::end_stage() {
  const int stage = setting_.stage;
  const auto is_own = [&](StorageId address) {
    const Marks::Mark* mark = setting_.marks.find(address);
    return mark != nullptr && mark->run == run_ && mark->writer == stage && !mark->buffer;
  };
  if (setting_.plan.ends[stage].gathers && setting_.arrangement.grid.tensor > 1) {
    roots_.for_each_alive([&](const at::Tensor& root) {
      if (is_own(storage_id(root))) make_whole(root);
    });
  }
  if (setting_.purpose != Purpose::kWorking) {
    roots_.for_each_alive([&](const at::Tensor& root) {
      if (is_own(storage_id(root)) && root.requires_grad()) result_.outputs.push_back(root);
    });
  }
  const Unintercepted plain;
  const at::Device device = setting_.binding.shards().store().device();
  for (const StorageId address : storages_) {
    const Marks::Mark& mark = *setting_.marks.find(address);
    const c10::Storage storage(mark.storage.lock());
    if (!storage || !is_own(address)) continue;
    const at::Tensor bytes = whole_storage(storage);
    if (is_split(bytes)) continue;
    result_.offered_bytes += bytes.numel();
    if (setting_.purpose == Purpose::kRehearsingAgain) continue;
    result_.offers.push_back(setting_.courier.offer(
        concat(setting_.key, "/", stage, "/", mark.number), bytes.to(device)));
  }
  result_.transcript.back().roots = roots_.count();
  result_.outlets =
      roots_.outlets(stage, [&](int root, StorageId storage) { return owner_of(root, storage); });
  std::vector<Edge*> edges;
  edges.reserve(result_.outlets.size());
  for (auto& [root, outlet] : result_.outlets) edges.push_back(&outlet.edge);
  roots_.seal(edges);
  phase_ = Phase::kEnded;
}

}  // namespace aliquot
