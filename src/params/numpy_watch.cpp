#include "params/numpy_watch.h"

#include "base/transformed.h"
#include "internals/storage.h"

namespace aliquot {

bool NumpyWatch::has_array(int parameter) const {
  free_exported(residency_.storage(parameter), tensors_.tensor(parameter));
  return is_exported(residency_.storage(parameter));
}

void NumpyWatch::watch(int parameter, Buffer memory) {
  const bool exported = was_exported(residency_.storage(parameter), memory.tensor);
  left_[parameter].memory = exported ? std::move(memory) : Buffer();
  accept_changes(parameter);
}

void NumpyWatch::update(int parameter) {
  const at::Tensor& memory = left_[parameter].memory.tensor;
  if (memory.defined()) memory.copy_(tensors_.read_shards(parameter));
  accept_changes(parameter);
}

bool NumpyWatch::accept_changes(int parameter) {
  Left& left = left_[parameter];
  if (!left.memory.tensor.defined()) return false;
  const uint64_t before = std::exchange(left.checksum, checksum_of(left.memory.tensor));
  return before != left.checksum;
}

void NumpyWatch::refuse_lost_write(int parameter) {
  if (const auto name = accept_changes(parameter) ? namer_(parameter) : std::nullopt) {
    fail("a write through a NumPy array has not reached parameter '", *name,
         "', which has moved since the array was made; make the array and write to it inside one "
         "`with aliquot.gathered(model):`");
  }
}

void NumpyWatch::scan(int parameter) {
  if (tensors_.is_empty(parameter)) return;
  const bool exported = is_exported(residency_.storage(parameter));
  if (exported && !residency_.is_guarded()) exposed_.insert(parameter);
  if (!exported || !has_array(parameter)) take(parameter);
}

void NumpyWatch::require_equal_copies(const Communicator& group, const std::set<int>& parameters,
                                      const std::string& call) {
  if (parameters.empty()) return;
  exposed_.insert(parameters.begin(), parameters.end());
  const std::vector<uint64_t> own = transformed(parameters, [&](int parameter) {
    if (tensors_.is_non_local(parameter)) return uint64_t{0};
    return checksum_of(tensors_.read_shards(parameter).cpu());
  });
  const auto all = tensors_.shards().all_gather_object(group, call, own);
  size_t index = 0;
  for (const int parameter : parameters) {
    std::optional<size_t> first;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank][index] == 0) continue;
      if (!first) first = rank;
      if (all[rank][index] == all[*first][index]) continue;
      fail("a write through a NumPy array has left rank ", group.job_ranks()[*first], " and rank ",
           group.job_ranks()[rank], " with different values of parameter '",
           tensors_.name(parameter),
           "'; make it on all ranks, or make the array and write to it inside a "
           "`with aliquot.gathered(model):` that all ranks enter");
    }
    ++index;
  }
  exposed_.clear();
}

}  // namespace aliquot
