#include "tensor/partitioned_activations.h"

#include <thread>

#include "activations/swapper.h"
#include "base/error.h"
#include "internals/keys.h"
#include "internals/raw_access.h"

namespace aliquot {
namespace {

constexpr std::chrono::minutes kLongestWaitForSlice(1);

std::atomic<int64_t> models_with_slices = 0;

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
  Partitioned(const PartitionedActivations& slices, std::string key, const at::Tensor& bytes)
      : mesh_(slices.mesh_),
        shared_(slices.shared_),
        made_after_(shared_->collectives),
        key_(std::move(key)),
        own_(slice_of(bytes, mesh_->place().tensor, mesh_->grid().tensor).clone()),
        exposed_(mesh_->p2p().expose(key_, own_)),
        entry_(Swapper::count_for_running_pass(own_.numel())) {}

  ~Partitioned() override {
    const std::lock_guard lock(shared_->mutex);
    shared_->retired.push_back(std::move(exposed_));
  }

  std::unique_ptr<Copy> write(int64_t /*offset*/, at::Tensor /*from*/) override {
    fail("an activation that is divided among the tensor-parallel ranks cannot be written");
  }

  std::unique_ptr<Copy> read(int64_t /*offset*/, at::Tensor into) override {
    Grid::Place place = mesh_->place();
    const int own = place.tensor;
    const int ranks = mesh_->grid().tensor;
    slice_of(into, own, ranks).copy_(own_);
    for (int distance = 1; distance < ranks; ++distance) {
      place.tensor = (own + distance) % ranks;
      fetch(mesh_->grid().rank(place), slice_of(into, place.tensor, ranks));
    }
    return std::make_unique<FinishedCopy>();
  }

 private:
  /// Retries, since until the next collective the other rank may have yet to expose its slice.
  void fetch(int from, const at::Tensor& into) const {
    const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForSlice;
    while (!mesh_->p2p().get(from, key_, into, "a slice of an activation")) {
      if (shared_->collectives != made_after_ || std::chrono::steady_clock::now() > deadline) {
        fail("rank ", from,
             " does not have its slice of an activation that backward needs; tensor-parallel "
             "ranks must make the same forward and backward passes");
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  std::shared_ptr<Mesh> mesh_;
  std::shared_ptr<Shared> shared_;
  int64_t made_after_;
  std::string key_;
  at::Tensor own_;
  std::shared_ptr<void> exposed_;
  Ledger::Entry entry_;
};

PartitionedActivations::PartitionedActivations(std::shared_ptr<Mesh> mesh)
    : mesh_(std::move(mesh)), model_(models_with_slices++) {}

std::shared_ptr<void> PartitionedActivations::partition(const at::Tensor& whole) {
  if (std::cmp_less(whole.nbytes(), mesh_->grid().tensor) ||
      whole.nbytes() != whole.storage().nbytes()) {
    return nullptr;
  }
  const Unintercepted plain;
  const std::lock_guard lock(values_mutex());
  const ValuePtr value = value_for(whole);
  value->allocation = std::make_unique<Partitioned>(
      *this, concat("activation ", shared_->collectives.load(), " of model ", model_),
      whole_storage(whole.storage()));
  watch_new_storage(whole);
  return value;
}

std::vector<std::shared_ptr<void>> PartitionedActivations::before_collective() {
  const std::lock_guard lock(shared_->mutex);
  ++shared_->collectives;
  return std::exchange(shared_->retired, {});
}

}  // namespace aliquot
