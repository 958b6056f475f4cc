#include "tensor/partitioned_activations.h"

#include <thread>

#include "activations/swapper.h"
#include "base/error.h"
#include "internals/keys.h"
#include "internals/raw_access.h"

namespace aliquot {
namespace {

constexpr std::chrono::minutes kLongestWaitForSlice(1);

at::Tensor slice_of(const at::Tensor& bytes, int rank, int ranks) {
  return bytes.slice(0, bytes.numel() * rank / ranks, bytes.numel() * (rank + 1) / ranks);
}

struct FinishedCopy final : Copy {
  bool done() const override { return true; }
  void wait() override {}
};

}  // namespace

/// An allocation that is spread over the ranks. It can only be read, and only in full.
class PartitionedActivations::Partitioned final : public Allocation {
 public:
  /// The caller holds `values_mutex`.
  Partitioned(std::shared_ptr<PartitionedActivations> owner, const at::Tensor& bytes)
      : owner_(std::move(owner)),
        own_(slice_of(bytes, mesh_.place().tensor, mesh_.grid().tensor).clone()),
        entry_(Swapper::count_for_running_pass(own_.numel())) {}

  ~Partitioned() override {
    const std::lock_guard lock(owner_->mutex_);
    owner_->retired_.push_back(std::move(exposed_));
  }

  std::unique_ptr<Copy> start(bool writing, int64_t /*offset*/, at::Tensor into) override {
    if (writing)
      fail("an activation that is divided among the tensor-parallel ranks cannot be written");
    Grid::Place place = mesh_.place();
    const int own = place.tensor;
    const int ranks = mesh_.grid().tensor;
    if (!into.is_cpu() && all_gather(into)) return std::make_unique<FinishedCopy>();
    slice_of(into, own, ranks).copy_(own_);
    for (int distance = 1; distance < ranks; ++distance) {
      place.tensor = (own + distance) % ranks;
      fetch(mesh_.grid().rank(place), slice_of(into, place.tensor, ranks));
    }
    return std::make_unique<FinishedCopy>();
  }

 private:
  /// False unless all ranks want it here. An accelerator's `fetch` passes through host memory.
  bool all_gather(const at::Tensor& into) const {
    const std::string call = "a gather of a partitioned activation";
    const Axis& ranks = mesh_.tensor();
    if (ranks.all_gather_distinct(call, key_, RequestKind::kOptionalSyncPoint).size() != 1)
      return false;
    const auto slices = transformed(first_ranks(ranks.size()),
                                    [&](int rank) { return slice_of(into, rank, ranks.size()); });
    const auto shapes = transformed(slices, [](auto& slice) { return slice.sizes().vec(); });
    const std::vector<at::Tensor> parts = ranks.all_gather(own_, shapes, call);
    for (size_t rank = 0; rank < parts.size(); ++rank) slices[rank].copy_(parts[rank]);
    return true;
  }

  /// Retries, since until the next collective the other rank may have yet to expose its slice.
  void fetch(int from, const at::Tensor& into) const {
    const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForSlice;
    while (!mesh_.p2p().get(from, key_, into, "a slice of an activation")) {
      if (owner_->collectives_ != made_after_ || std::chrono::steady_clock::now() > deadline) {
        fail("rank ", from,
             " does not have its slice of an activation that backward needs; tensor-parallel "
             "ranks must make the same forward and backward passes");
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  /// Shared, as an allocation may outlive its model.
  std::shared_ptr<PartitionedActivations> owner_;
  const Mesh& mesh_ = *owner_->mesh_;
  int64_t made_after_ = owner_->collectives_;
  std::string key_ = concat("activation ", made_after_, " of model ", owner_->model_);
  at::Tensor own_;
  std::shared_ptr<void> exposed_ = mesh_.p2p().expose(key_, own_);
  Ledger::Entry entry_;
};

std::shared_ptr<void> PartitionedActivations::partition(const at::Tensor& whole) {
  if (std::cmp_less(whole.nbytes(), mesh_->grid().tensor) ||
      whole.nbytes() != whole.storage().nbytes()) {
    return nullptr;
  }
  const Unintercepted plain;
  const std::lock_guard lock(values_mutex());
  const ValuePtr value = value_for(whole);
  value->allocation =
      std::make_unique<Partitioned>(shared_from_this(), whole_storage(whole.storage()));
  watch_new_storage(whole);
  return value;
}

std::shared_ptr<void> PartitionedActivations::before_collective() {
  const std::lock_guard lock(mutex_);
  ++collectives_;
  return {
      nullptr, [this, retired = std::exchange(retired_, {})](void*) mutable {
        Sequencer& group = mesh_->tensor().sequencer();
        if (!retired.empty()) leaving_.emplace_back(group.last_enqueued(), std::move(retired));
        while (!leaving_.empty() && (!leaving_.front().first || group.done(leaving_.front().first)))
          leaving_.pop_front();
      }};
}

}  // namespace aliquot
