#include "shard/eight_bits.h"

#include <ATen/ops/empty.h>

#include <limits>

#include "base/transformed.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr int64_t kScaledTogether = 128;
constexpr double kLargestCode = 127;

int64_t scale_count(int64_t size) {
  return (size + kScaledTogether - 1) / kScaledTogether;
}

/// Whole blocks, which are quantized together.
struct BlockRun {
  Range range;
  /// A column, with a row for each block.
  at::Tensor scales;
  at::Tensor codes;
  /// fp32 scratch, which all runs share: a row for each block, and the elements of `range`.
  at::Tensor blocks;
  at::Tensor flat;
};

std::vector<BlockRun> runs_of(const at::Tensor& bytes, int64_t size) {
  const int64_t scale_bytes = scale_count(size) * int64_t{sizeof(float)};
  const at::Tensor scales = bytes.narrow(0, 0, scale_bytes).view(at::kFloat).view({-1, 1});
  const at::Tensor codes = bytes.narrow(0, scale_bytes, size).view(at::kChar);
  // On a CPU, a run stays in the cache from one operator to the next.
  const int64_t most = bytes.is_cpu() ? kChunk / 2 : round_up(size, kScaledTogether);
  const at::Tensor scratch =
      at::empty({scale_count(std::min(most, size)), kScaledTogether}, scales.options());
  return transformed(split({0, size}, most), [&](Range range) {
    const int64_t rows = scale_count(range.size());
    return BlockRun{range, scales.narrow(0, range.begin / kScaledTogether, rows),
                    part(codes, range), scratch.narrow(0, 0, rows),
                    scratch.view({-1}).narrow(0, 0, range.size())};
  });
}

}  // namespace

bool suits_eight_bits(const Layout::Parameter& parameter) {
  return parameter.format != Format::kOther && parameter.shape.size() > 1;
}

bool suits_eight_bits(const Layout& layout, int unit) {
  return std::ranges::any_of(layout.units()[unit].parameters, [&](int parameter) {
    return suits_eight_bits(layout.parameters()[parameter]);
  });
}

int64_t eight_bit_bytes(int64_t size) {
  return round_up(scale_count(size) * int64_t{sizeof(float)} + size, 16);
}

void to_eight_bits(const at::Tensor& elements, const at::Tensor& bytes, const Residual& residual) {
  if (elements.numel() == 0) return;
  for (const auto& [range, scales, codes, blocks, flat] : runs_of(bytes, elements.numel())) {
    const at::Tensor left = residual.values.defined() ? part(residual.values, range) : at::Tensor();
    std::vector<Addend> addends{{{part(elements, range)}}};
    if (left.defined()) addends.push_back({{left}, residual.unit});
    if (range.size() < blocks.numel()) blocks[-1].zero_();
    sum({flat}, addends);
    at::Tensor rounded = blocks.abs();
    scales.copy_(rounded.amax(1, true).div_(kLargestCode))
        .clamp_min_(std::numeric_limits<float>::min());
    codes.copy_(rounded.copy_(blocks).div_(scales).round_().view({-1}).narrow(0, 0, range.size()));
    if (!left.defined()) continue;
    blocks.sub_(rounded.mul_(scales)).div_(residual.unit).nan_to_num_(0, 0, 0);
    left.copy_(flat);
  }
}

void from_eight_bits(const at::Tensor& bytes, const at::Tensor& elements) {
  if (elements.numel() == 0) return;
  for (const auto& [range, scales, codes, blocks, flat] : runs_of(bytes, elements.numel())) {
    flat.copy_(codes);
    blocks.mul_(scales);
    part(elements, range).copy_(flat);
  }
}

}  // namespace aliquot
