#include "places.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

#include "allocators.h"
#include "queues.h"

namespace late {
namespace {

/// Beyond this, a tensor counts as using its gaps.
constexpr size_t kMostRuns = 256;

}  // namespace

Place::Place(const at::Tensor& tensor)
    : data_(static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))),
      sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      type_(tensor.scalar_type()),
      conjugate_(tensor.is_conj()),
      negative_(tensor.is_neg()) {
  TORCH_CHECK(tensor.is_cpu() || extent() == 0 || is_on_device({data_, extent()}),
              "illegal address: a tensor of shape ", tensor.sizes(), " is not in device memory");
}

size_t Place::extent() const {
  return at::detail::computeStorageNbytes(sizes_, strides_, c10::elementSize(type_));
}

at::Tensor Place::alias() const {
  at::Tensor tensor = extent() == 0 ? zeros() : at::from_blob(data_, sizes_, strides_, type_);
  tensor._set_conj(conjugate_);
  tensor._set_neg(negative_);
  return tensor;
}

at::Tensor Place::zeros() const {
  at::Tensor tensor = at::empty_strided(sizes_, strides_, type_);
  if (extent() > 0) std::memset(tensor.data_ptr(), 0, extent());
  return tensor;
}

void Place::add_to(std::vector<Bytes>& ranges) const {
  if (extent() == 0) return;
  const size_t item = c10::elementSize(type_);
  std::vector<std::pair<size_t, size_t>> steps;
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] > 1) steps.emplace_back(strides_[dim] * item, sizes_[dim]);
  }
  std::sort(steps.begin(), steps.end());
  std::vector<Bytes> runs{{data_, item}};
  for (const auto& [stride, count] : steps) {
    const size_t before = runs.size();
    if (before == 1 && stride <= runs[0].size) {
      runs[0].size += stride * (count - 1);
    } else if (before * count > kMostRuns) {
      return ranges.push_back({data_, extent()});
    } else {
      for (size_t run = before; run < before * count; ++run) {
        runs.push_back({static_cast<const char*>(runs[run - before].data) + stride, runs[0].size});
      }
    }
  }
  ranges.insert(ranges.end(), runs.begin(), runs.end());
}

std::vector<Bytes> Place::ranges() const {
  std::vector<Bytes> all;
  add_to(all);
  return all;
}

void upload(const std::string& name, const at::Tensor& to, const at::Tensor& from) {
  const Place place(to);
  launch(current_stream(), name, {}, place.ranges(), [place, from] { place.alias().copy_(from); });
}

}  // namespace late
