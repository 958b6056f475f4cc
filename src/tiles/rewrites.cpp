#include "tiles/rewrites.h"

#include <ATen/ops/max_pool1d_with_indices.h>

#include <ATen/ops/_unsafe_view.h>
#include "tiles/box.h"

namespace aliquot::tiles {
namespace {

/// Without gradients, the CPU's composite `max_pool1d` reads its input's memory itself.
void pool_with_indices(Call& call) {
  const ConstArguments in = call.arguments();
  const at::Tensor pooled = std::get<0>(
      at::max_pool1d_with_indices(in[0].toTensor(), in[1].toDimVector(), in[2].toDimVector(),
                                  in[3].toDimVector(), in[4].toDimVector(), in[5].toBool()));
  call.finish({pooled.is_cpu() && !pooled.requires_grad() ? pooled.contiguous() : pooled});
}

bool is_global_max_pool(const Call& call) {
  if (call.name() != "aten::adaptive_max_pool2d" && call.name() != "aten::adaptive_max_pool3d")
    return false;
  return call.arguments().size() == 2 &&
         c10::multiply_integers(call.arguments()[1].toDimVector()) == 1;
}

void pool_globally(Call& call) {
  const at::Tensor self = call.arguments()[0].toTensor();
  const int64_t first = self.dim() - (call.name().ends_with("2d") ? 2 : 3);
  Shape sizes(self.sizes().slice(0, first));
  sizes.resize(self.dim(), 1);
  const auto [values, indices] = self.flatten(first).max(-1);
  call.finish({values.view(sizes), indices.view(sizes)});
}

/// The CPU's `repeat` copies small tensors' memory itself.
void repeat_by_expanding(Call& call) {
  const at::Tensor self = call.arguments()[0].toTensor();
  const Shape repeats = call.arguments()[1].toDimVector();
  const int64_t added = std::ssize(repeats) - self.dim();
  at::Tensor spread = self;
  Shape expanded;
  Shape sizes;
  for (int64_t dim = 0; dim < std::ssize(repeats); ++dim) {
    const int64_t size = dim < added ? 1 : self.size(dim - added);
    if (dim < added) spread = spread.unsqueeze(std::ssize(expanded));
    if (repeats[dim] != 1 && size != 1) {
      spread = spread.unsqueeze(std::ssize(expanded));
      expanded.append({repeats[dim], size});
    } else {
      expanded.push_back(repeats[dim] * size);
    }
    sizes.push_back(repeats[dim] * size);
  }
  call.finish(
      {at::_unsafe_view(spread.expand(expanded).clone(at::MemoryFormat::Contiguous), sizes)});
}

bool is_valid_repeat(const Call& call) {
  if (call.name() != "aten::repeat") return false;
  const Shape repeats = call.arguments()[1].toDimVector();
  return std::ssize(repeats) >= call.arguments()[0].toTensor().dim() &&
         std::ranges::all_of(repeats, [](int64_t each) { return each >= 0; });
}

}  // namespace

bool run_as_other_operators(Call& call) {
  if (call.name() == "aten::max_pool1d") {
    pool_with_indices(call);
  } else if (is_global_max_pool(call)) {
    pool_globally(call);
  } else if (is_valid_repeat(call)) {
    repeat_by_expanding(call);
  } else {
    return false;
  }
  return true;
}

}  // namespace aliquot::tiles
