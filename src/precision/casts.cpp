#include "precision/casts.h"

#include "dispatch/region.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr size_t kAttentionMask = 3;
constexpr size_t kRunningMean = 3;

bool castable(const at::Tensor& tensor) {
  return format_of(tensor.scalar_type()) != Format::kOther;
}

/// Clamps, as fp32's lowest value would round to -inf, and a fully masked row then give NaN.
at::Tensor cast_mask(const at::Tensor& mask, at::ScalarType type) {
  if (mask.scalar_type() == type || type == at::kFloat) return mask.to(type);
  const double largest = type == at::kHalf ? double{std::numeric_limits<at::Half>::max()}
                                           : double{std::numeric_limits<at::BFloat16>::max()};
  const at::Tensor fp32 = mask.to(at::kFloat);
  return fp32.where(fp32.isinf(), fp32.clamp(-largest, largest)).to(type);
}

/// A cast would turn a write into one to a copy. A scatter's `self` is never cast.
bool may_cast(const Call& call) {
  return call.info.cast == CastRule::kFollowSelf ||
         std::ranges::none_of(call.operands(),
                              [](const Operand& each) { return each.usage >= Usage::kUpdate; });
}

bool has_one_floating_dtype(const Call& call) {
  std::optional<at::ScalarType> seen;
  bool one = true;
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    if (!castable(tensor)) return;
    one = one && tensor.scalar_type() == seen.value_or(tensor.scalar_type());
    seen = tensor.scalar_type();
  });
  return one;
}

}  // namespace

void cast_arguments(Call& call, std::optional<at::ScalarType> weight) {
  const CastRule rule = call.info.cast;
  if (rule == CastRule::kNone || !may_cast(call)) return;
  const auto is_mask = [&](size_t position) {
    return rule == CastRule::kAttention && position == kAttentionMask;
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
  for_each_tensor(call.arguments(), [&](size_t position, const at::Tensor& tensor) {
    if (exempt(position, tensor)) return;
    const at::ScalarType type = tensor.scalar_type();
    mixed = mixed || type != first.value_or(type);
    if (!first) first = type;
    if (!half && type != at::kFloat) half = type;
    if (position == kRunningMean && call.info.has_statistics) statistics = type;
  });
  if (!mixed || (rule == CastRule::kNorm && !weight)) return;

  at::ScalarType target = weight.value_or(half.value_or(at::kFloat));
  if (rule == CastRule::kFp32) target = at::kFloat;
  if (rule == CastRule::kNorm) target = statistics.value_or(at::kFloat);
  if (rule == CastRule::kFollowSelf) target = first.value_or(target);
  // Batch normalisation takes a half-precision input beside fp32 everything else.
  const bool keep_input = rule == CastRule::kNorm && statistics == at::kFloat;
  replace_tensors(call.rewrite(), [&](size_t position, const at::Tensor& tensor) {
    if (exempt(position, tensor) || (keep_input && position == 0)) return tensor;
    return is_mask(position) ? cast_mask(tensor, target) : tensor.to(target);
  });
}

void CastLayer::run(Call& call, const Next& next) {
  // Autocast may yet give the operators inside a composite one several dtypes.
  if (has_one_floating_dtype(call) && !call.keys.has_any(c10::autocast_dispatch_keyset))
    return next.ignore(call);
  if (call.info.cast == CastRule::kNone) return next(call);
  std::optional<at::ScalarType> weight;
  for (const Operand& each : call.operands()) {
    if (each.tag && !weight) weight = each.tensor.scalar_type();
  }
  cast_arguments(call, weight);
  next(call);
}

void AutocastFp32Layer::run(Call& call, const Next& next) {
  if (!call.info.reads_data()) return next(call);
  const auto is_fp16 = [](const Operand& each) { return each.tensor.scalar_type() == at::kHalf; };
  if (call.info.overflows_fp16 && std::ranges::any_of(call.operands(), is_fp16) && may_cast(call) &&
      in_programs_code()) {
    if (const auto dtype = call.op.schema().argumentIndexWithName("dtype")) {
      if (call.arguments()[*dtype].isNone()) call.rewrite()[*dtype] = at::kFloat;
    } else {
      call.replace_operands([&](const Operand& each) {
        return is_fp16(each) ? each.tensor.to(at::kFloat) : each.tensor;
      });
    }
  }
  // The operators that this one calls have the dtypes that it expects.
  next.opaque(call);
}

}  // namespace aliquot
