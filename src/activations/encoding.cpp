#include "activations/encoding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/gt.h>
#include <ATen/ops/le.h>
#include <ATen/ops/searchsorted.h>

#include "base/sizes.h"
#include "graph/operands.h"

namespace aliquot {
namespace {

using EncodingPtr = std::shared_ptr<const Encoding>;

constexpr int64_t kBitsInByte = 8;
constexpr int64_t kMostTaps = 256;

at::Tensor flat_elements(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

at::Tensor allocate_like(const at::Tensor& like) {
  return at::empty_strided(like.sizes(), like.strides(), like.options());
}

/// A byte for every eight elements of `tensor`, in the order of memory; `test` sets their flags.
/// The product gathers the lowest bit of each of a word's bytes in its highest byte.
at::Tensor pack_bits(const at::Tensor& tensor,
                     const std::function<void(const at::Tensor&, at::Tensor&)>& test) {
  const at::Tensor flags = tensor.new_zeros({round_up(tensor.numel(), kBitsInByte)}, at::kBool);
  at::Tensor used = flags.narrow(0, 0, tensor.numel());
  test(flat_elements(tensor), used);
  return flags.view(at::kLong).mul_(0x0102040810204080).bitwise_right_shift_(56).to(at::kByte);
}

/// Ones and zeros.
at::Tensor unpack_bits(const at::Tensor& code, const at::Tensor& like) {
  const auto one_bit_of_each_byte = static_cast<int64_t>(0x8040201008040201);
  const at::Tensor flags =
      code.to(at::kLong).mul_(0x0101010101010101).bitwise_and_(one_bit_of_each_byte);
  at::Tensor tensor = allocate_like(like);
  flat_elements(tensor).copy_(flags.view(at::kByte).narrow(0, 0, like.numel()).clamp_max_(1));
  return tensor;
}

EncodingPtr flags_of(void (*test)(const at::Tensor&, at::Tensor&)) {
  return std::make_shared<Encoding>(Encoding{
      [test](const at::Tensor& tensor) { return pack_bits(tensor, test); }, unpack_bits, 1});
}

void is_set(const at::Tensor& values, at::Tensor& flags) {
  flags.copy_(values);
}

/// Dropout's noise is zero or one other number, whose bytes follow the bits.
EncodingPtr noise() {
  const auto encode = [](const at::Tensor& tensor) {
    return at::cat({pack_bits(tensor, is_set), tensor.amax().view({1}).view(at::kByte)});
  };
  const auto decode = [](const at::Tensor& code, const at::Tensor& like) {
    const int64_t bits = code.numel() - like.element_size();
    return unpack_bits(code.slice(0, 0, bits), like)
        .mul_(code.slice(0, bits).clone().view(like.scalar_type()).squeeze());
  };
  return std::make_shared<Encoding>(Encoding{encode, decode, 1});
}

EncodingPtr shape_alone() {
  return std::make_shared<Encoding>(
      Encoding{[](const at::Tensor& tensor) { return tensor.new_empty({0}); },
               [](const at::Tensor&, const at::Tensor& like) { return allocate_like(like); }, 0});
}

/// A max pooling's index as the number of its element in its window. Null if a byte cannot hold
/// that.
EncodingPtr window_taps(const Call& call, int64_t rank) {
  const auto list = [&](std::string_view name) {
    const c10::DimVector given = named_argument(call, name).toDimVector();
    return given.size() == 1 ? c10::DimVector(rank, given[0]) : given;
  };
  const at::Tensor& input = call.arguments()[0].toTensor();
  const c10::DimVector kernel = list("kernel_size");
  const c10::DimVector stride = list("stride").empty() ? kernel : list("stride");
  const c10::DimVector padding = list("padding");
  const c10::DimVector dilation = list("dilation");
  if (input.dim() <= rank || c10::multiply_integers(kernel) > kMostTaps) return nullptr;
  const c10::DimVector plane(input.sizes().slice(input.dim() - rank));
  // Positions in the input's plane: of `counts` elements along each axis, `steps` apart.
  const auto lattice = [=](const at::Tensor& like, at::IntArrayRef counts,
                           const c10::DimVector& steps, int64_t shift) {
    at::Tensor positions = like.new_zeros({});
    for (int64_t axis = 0; axis < rank; ++axis) {
      positions = positions.unsqueeze(-1) * plane[axis] +
                  at::arange(counts[axis], like.options()) * steps[axis] - shift * padding[axis];
    }
    return positions;
  };
  const auto corners = [=](const at::Tensor& like) {
    return lattice(like, like.sizes().slice(like.dim() - rank), stride, 1);
  };
  const auto taps = [=](const at::Tensor& like) {
    return std::get<0>(lattice(like, kernel, dilation, 0).flatten().sort());
  };
  const auto encode = [=](const at::Tensor& indices) {
    const at::Tensor offsets = (indices - corners(indices)).contiguous();
    return at::searchsorted(taps(indices), offsets, /*out_int32=*/true).to(at::kByte);
  };
  const auto decode = [=](const at::Tensor& code, const at::Tensor& like) {
    return allocate_like(like).copy_(taps(like).take(code.to(at::kLong))).add_(corners(like));
  };
  return std::make_shared<Encoding>(Encoding{encode, decode, kBitsInByte});
}

}  // namespace

Encodings encodings_for(const Call& call, bool in_dropout) {
  static const EncodingPtr kMask = flags_of(is_set);
  // Each as its operator's backward compares, which differ for NaN.
  static const EncodingPtr kNotOff = flags_of([](const at::Tensor& values, at::Tensor& flags) {
    at::le_out(flags, values, 0).logical_not_();
  });
  static const EncodingPtr kPositive =
      flags_of([](const at::Tensor& values, at::Tensor& flags) { at::gt_out(flags, values, 0); });
  static const EncodingPtr kNoise = noise();
  static const EncodingPtr kShape = shape_alone();

  EncodingPtr of_floats;
  EncodingPtr of_indices;
  switch (call.info.saves) {
    case SaveRule::kAll:
      break;
    case SaveRule::kRelu:
      of_floats = kNotOff;
      break;
    case SaveRule::kLeakyRelu:
      of_floats = kPositive;
      break;
    case SaveRule::kMaxPool:
      of_indices = window_taps(call, call.name().starts_with("aten::max_pool2d") ? 2 : 3);
      [[fallthrough]];
    case SaveRule::kShape:
      of_floats = kShape;
      break;
  }
  if (in_dropout && call.name().starts_with("aten::mul")) of_floats = kNoise;
  return [of_floats, of_indices](const at::Tensor& tensor) -> EncodingPtr {
    if (!is_plain(tensor) || !tensor.is_non_overlapping_and_dense()) return nullptr;
    if (tensor.scalar_type() == at::kBool) return kMask;
    return tensor.is_floating_point()          ? of_floats
           : tensor.scalar_type() == at::kLong ? of_indices
                                               : nullptr;
  };
}

}  // namespace aliquot
