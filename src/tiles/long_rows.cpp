// `topk` on a flat tensor, and `gather` and `scatter` on any, where one row is too long to be
// whole, as in the losses that train on a volume's hardest voxels.
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>

#include "tiles/joins.h"
#include "tiles/rows.h"
#include "tiles/rules.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

constexpr int64_t kDigitBits = 16;
constexpr int64_t kDigits = int64_t{1} << kDigitBits;

/// Integers in the order of floating-point `values`, with NaN the greatest; or in the reverse.
NodePtr ordered_keys(const NodePtr& values, bool reversed) {
  return elementwise({values}, at::kLong, [reversed](const Tiles& in) {
    const at::Tensor wide = in[0].to(at::kDouble);
    const at::Tensor bits = wide.masked_fill(wide.isnan(), NAN).contiguous().view(at::kLong);
    const at::Tensor keys = bits.where(bits >= 0, bits ^ INT64_MAX);
    return reversed ? ~keys : keys;
  });
}

/// The `k`th greatest key, by radix selection: each sweep counts one digit of those still in play.
int64_t kth_greatest(const NodePtr& keys, int64_t k) {
  int64_t found = 0;
  for (int64_t shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    // The first digit has a sign.
    const int64_t lowest = shift == 64 - kDigitBits ? -kDigits / 2 : found * kDigits;
    at::Tensor counts;
    Sweep sweep = Sweep::over(keys);
    sweep.own_bytes = [&](const Box& box) { return 3 * keys->bytes(box); };
    sweep.run([&](const Box&, const Tiles& in) {
      const at::Tensor digits = in[0].bitwise_right_shift(shift);
      const at::Tensor in_play =
          digits.masked_select((digits >= lowest) & (digits <= lowest + (kDigits - 1)));
      const at::Tensor own = (in_play - lowest).bincount({}, kDigits);
      counts = counts.defined() ? counts + own : own;
    });
    const at::Tensor from_the_top = counts.flip(0).cumsum(0).cpu();
    const auto above = (from_the_top < k).sum().item<int64_t>();
    if (above > 0) k -= from_the_top[above - 1].item<int64_t>();
    found = lowest + (kDigits - 1 - above);
  }
  return found;
}

/// Of equal values it takes the first, which torch does not promise.
Results unsorted_topk(const RuleCall& call, const at::Tensor& self) {
  const int64_t k = call["k"].toInt();
  if (call["sorted"].toBool() || !self.is_floating_point() || k < 1 || k > self.numel())
    return std::nullopt;
  const NodePtr values = stored(node_of(self));
  const NodePtr keys = ordered_keys(values, !call["largest"].toBool());
  const int64_t least = kth_greatest(keys, k);
  const NodePtr greater = positions_in(
      elementwise({keys}, at::kBool, [least](const Tiles& in) { return in[0] > least; }));
  const NodePtr same = positions_in(
      elementwise({keys}, at::kBool, [least](const Tiles& in) { return in[0] == least; }));
  const NodePtr indices = concatenate({greater, narrow(same, 0, {0, k - greater->sizes[0]})}, 0);
  return {{tensor_of(take_rows(values, 0, indices)), tensor_of(indices)}};
}

/// Indices along `dim` of a tensor of `sizes`, as a flat list of indices into it once flattened.
NodePtr flat_indices(const NodePtr& given, at::IntArrayRef sizes, int64_t dim) {
  const NodePtr index = cast(given, at::kLong);
  require_indices(index, {0, sizes[dim]}, sizes[dim]);
  Recipe recipe = broadcasting({index}, index->sizes);
  recipe.kernel = [dim, strides = row_major_strides(sizes)](const Box& box, const Tiles& in) {
    at::Tensor flat = in[0] * strides[dim];
    for (int64_t other = 0; other < flat.dim(); ++other) {
      if (other == dim) continue;
      flat.movedim(other, -1).add_(at::arange(box[other].begin, box[other].end, flat.options()),
                                   strides[other]);
    }
    return flat;
  };
  return reshape(lazy(index->sizes, index->options, std::move(recipe)),
                 {c10::multiply_integers(index->sizes)});
}

}  // namespace

Results along_long_row(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  if (call.name() == "topk") return self.dim() == 1 ? unsorted_topk(call, self) : std::nullopt;
  const at::Tensor index = call.tensor("index");
  const at::Tensor source = call.tensor("src");
  const bool scatters = source.defined() && source.sizes() == index.sizes() &&
                        source.dtype() == self.dtype() && call["reduce"].isNone();
  if ((!scatters && call.name() != "gather") || index.numel() == 0) return std::nullopt;
  const NodePtr rows = flat_indices(node_of(index), self.sizes(),
                                    at::maybe_wrap_dim(call["dim"].toInt(), self.dim()));
  const NodePtr flat = reshape(node_of(self), {self.numel()});
  if (!scatters) return call.give(reshape(take_rows(flat, 0, rows), index.sizes()));
  const NodePtr values = reshape(node_of(source), {source.numel()});
  return call.give(reshape(
      put_rows(flat, {0, rows, values, call.name().starts_with("scatter_add")}), self.sizes()));
}

}  // namespace aliquot::tiles
