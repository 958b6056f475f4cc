#include "precision/half_matmuls.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "dispatch/pass_context.h"
#include "internals/keys.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER,
                                        c10::DispatchKey::BackendSelect);
constexpr int64_t kBlockElements = int64_t{1} << 18;
constexpr int64_t kNarrowestBlock = 64;
constexpr int64_t kFewestMultiplications = int64_t{1} << 16;

bool has_instructions(const char* question) {
  const auto op = c10::Dispatcher::singleton().findSchema({question, ""});
  torch::jit::Stack answer;
  if (op) op->callBoxed(answer);
  return !op || answer.front().toBool();
}

/// With AVX-512 alone oneDNN emulates bf16 instructions, at a third to a fifth of its fp32 speed.
bool emulates_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512f") && !__builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool has_cast_layer() {
  return (is_installed(Place::kCast) && local_keys().included_.has(kInterceptKey)) ||
         current_pass().at(Place::kCast) != nullptr;
}

bool is_worth_widening(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType type = a.scalar_type();
  if (!is_half(format_of(type)) || !has_cast_layer() ||
      (keys & kBackends).highestPriorityTypeId() != c10::DispatchKey::CPU) {
    return false;
  }
  static const bool kBf16 =
      has_instructions("mkldnn::_is_mkldnn_bf16_supported") && !emulates_bf16();
  static const bool kFp16 = has_instructions("mkldnn::_is_mkldnn_fp16_supported");
  // A matrix-vector product is memory-bound, even in torch's own loop.
  return !(type == at::kBFloat16 ? kBf16 : kFp16) && b.scalar_type() == type && a.dim() == 2 &&
         b.dim() == 2 && a.size(1) == b.size(0) &&
         a.numel() * b.size(1) >= kFewestMultiplications && (a.size(0) > 1 || b.stride(0) != 1);
}

/// `a @ b + bias`, a block at a time in fp32. `bias` is undefined, or has the result's shape.
at::Tensor by_blocks(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {}) {
  const Unintercepted plain;
  const NoAutocast no_autocast;
  at::Tensor out = a.new_empty({a.size(0), b.size(1)});
  const int64_t side = std::clamp<int64_t>(kBlockElements / a.size(1), kNarrowestBlock, 512);
  for (const Range rows : split({0, a.size(0)}, side)) {
    const at::Tensor left = a.narrow(0, rows.begin, rows.size()).to(at::kFloat);
    for (const Range columns : split({0, b.size(1)}, side)) {
      const auto block_of = [&](const at::Tensor& whole) {
        return whole.narrow(0, rows.begin, rows.size()).narrow(1, columns.begin, columns.size());
      };
      at::Tensor block = at::mm(left, b.narrow(1, columns.begin, columns.size()).to(at::kFloat));
      if (bias.defined()) block.add_(block_of(bias));
      block_of(out).copy_(block);
    }
  }
  return out;
}

at::Tensor half_mm(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  if (!is_worth_widening(keys, a, b)) return at::_ops::mm::redispatch(keys & kBackends, a, b);
  return by_blocks(a, b);
}

at::Tensor half_addmm(c10::DispatchKeySet keys, const at::Tensor& bias, const at::Tensor& a,
                      const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  if (!is_worth_widening(keys, a, b) || bias.dtype() != a.dtype() || !beta.equal(1) ||
      !alpha.equal(1)) {
    return at::_ops::addmm::redispatch(keys & kBackends, bias, a, b, beta, alpha);
  }
  return by_blocks(a, b, bias.expand({a.size(0), b.size(1)}));
}

}  // namespace

void speed_up_half_matmuls() {
  // The last key before the back ends, which only factories use.
  [[maybe_unused]] static const torch::Library* const kLibrary = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                       c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    library->impl("mm", TORCH_FN(half_mm));
    library->impl("addmm", TORCH_FN(half_addmm));
    return library;
  }();
}

}  // namespace aliquot
