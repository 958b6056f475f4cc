#include "graph/mixing.h"

#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr size_t kAttentionMask = 3;
constexpr size_t kRunningMean = 3;

bool castable(const at::Tensor& tensor) {
  return format_of(tensor.scalar_type()) != Format::kOther;
}

}  // namespace

void unify_types(Mixing mixing, Arguments arguments, std::optional<at::ScalarType> weight) {
  const auto exempt = [&](size_t position, const at::Tensor& tensor) {
    return !castable(tensor) || (mixing == Mixing::kAttention && position == kAttentionMask &&
                                 tensor.scalar_type() == at::kFloat);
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
    return exempt(position, tensor) || (keep_input && position == 0) ? tensor : tensor.to(target);
  });
}

}  // namespace aliquot
