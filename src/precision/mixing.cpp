#include "precision/mixing.h"

#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr size_t kAttentionMask = 3;
constexpr size_t kRunningMean = 3;

bool castable(const at::Tensor& tensor) {
  return format_of(tensor.scalar_type()) != Format::kOther;
}

/// fp32's lowest number would round to -inf, and a row that is all masked would then give NaN.
at::Tensor narrow_mask(const at::Tensor& mask, at::ScalarType type) {
  if (mask.scalar_type() == type || type == at::kFloat) return mask.to(type);
  const double largest = type == at::kHalf ? double{std::numeric_limits<at::Half>::max()}
                                           : double{std::numeric_limits<at::BFloat16>::max()};
  const at::Tensor wide = mask.to(at::kFloat);
  return wide.where(wide.isinf(), wide.clamp(-largest, largest)).to(type);
}

}  // namespace

void unify_types(Mixing mixing, Arguments arguments, std::optional<at::ScalarType> weight) {
  const auto is_mask = [&](size_t position) {
    return mixing == Mixing::kAttention && position == kAttentionMask;
  };
  const auto exempt = [&](size_t position, const at::Tensor& tensor) {
    // A GPU's fused attention refuses an fp32 mask beside half precision, or misreads it.
    return !castable(tensor) ||
           (is_mask(position) && tensor.scalar_type() == at::kFloat && tensor.is_cpu());
  };
  std::optional<at::ScalarType> first;
  std::optional<at::ScalarType> half;
  std::optional<at::ScalarType> statistics;
  bool mixed = false;
  for_each_tensor(arguments, [&](size_t position, const at::Tensor& tensor) {
    if (exempt(position, tensor)) return;
    const at::ScalarType type = tensor.scalar_type();
    mixed = mixed || type != first.value_or(type);
    if (!first) first = type;
    if (!half && type != at::kFloat) half = type;
    // layer_norm has its bias there; only batch_norm and instance_norm take this many arguments.
    if (position == kRunningMean && arguments.size() > 8) statistics = type;
  });
  if (!mixed || (mixing == Mixing::kNorm && !weight)) return;

  at::ScalarType target = weight.value_or(half.value_or(at::kFloat));
  if (mixing == Mixing::kWiden) target = at::kFloat;
  if (mixing == Mixing::kNorm) target = statistics.value_or(at::kFloat);
  if (mixing == Mixing::kFollowSelf) target = first.value_or(target);
  // Batch normalisation takes a half-precision input beside fp32 everything else.
  const bool keep_input = mixing == Mixing::kNorm && statistics == at::kFloat;
  replace_tensors(arguments, [&](size_t position, const at::Tensor& tensor) {
    if (exempt(position, tensor) || (keep_input && position == 0)) return tensor;
    return is_mask(position) ? narrow_mask(tensor, target) : tensor.to(target);
  });
}

void widen_fp16(const c10::FunctionSchema& schema, Arguments arguments) {
  bool any = false;
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    any = any || tensor.scalar_type() == at::kHalf;
  });
  if (!any) return;
  if (const auto dtype = schema.argumentIndexWithName("dtype")) {
    if (arguments[*dtype].isNone()) arguments[*dtype] = at::kFloat;
    return;
  }
  replace_tensors(arguments, [](size_t, const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kHalf ? tensor.to(at::kFloat) : tensor;
  });
}

}  // namespace aliquot
