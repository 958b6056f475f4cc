#include "graph/digest.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include "base/codec.h"
#include "base/sizes.h"
#include "base/transformed.h"
#include "internals/keys.h"
#include "internals/raw_access.h"
#include "internals/streams.h"
#include "io/checksum.h"
#include "memory/buffer.h"

namespace aliquot {
namespace {

constexpr int64_t kWordsInRow = 4096;
/// Bounds the temporary products to 8 MiB.
constexpr int64_t kRowsAtOnce = 256;
constexpr size_t kMostWaitingDigests = 4096;

/// Odd, so that a change of any one word changes the sum, and otherwise in no pattern.
at::Tensor word_multipliers(int64_t count, at::Device device) {
  constexpr int64_t kFirst = 0x2545F4914F6CDD1D;
  constexpr int64_t kSecond = 0x5851F42D4C957F2D;
  const at::Tensor spread =
      at::arange(1, count + 1, at::TensorOptions(at::kLong).device(device)) * kFirst;
  return spread.bitwise_xor(spread.bitwise_right_shift(29)).mul_(kSecond).bitwise_or_(1);
}

/// A tree of weighted sums modulo 2^64, which no order of summing changes.
at::Tensor digest_on_device(const at::Tensor& bytes) {
  const bool aligned = bytes.numel() % 4 == 0 && bytes.storage_offset() % 4 == 0;
  at::Tensor words =
      bytes.numel() % 4 != 0 ? bytes : (aligned ? bytes : bytes.clone()).view(at::kInt);
  const at::Tensor multipliers =
      word_multipliers(std::min(words.numel(), kWordsInRow), bytes.device());
  while (words.numel() > kWordsInRow) {
    const int64_t rows = words.numel() / kWordsInRow;
    const at::Tensor table = words.slice(0, 0, rows * kWordsInRow).view({rows, kWordsInRow});
    const at::Tensor rest = words.slice(0, table.numel());
    std::vector<at::Tensor> sums{(rest * multipliers.slice(0, 0, rest.numel())).sum(0, true)};
    for (const Range range : split({0, rows}, kRowsAtOnce))
      sums.push_back((table.slice(0, range.begin, range.end) * multipliers).sum(1));
    words = at::cat(sums).view(at::kInt);
  }
  return (words * multipliers.slice(0, 0, words.numel())).sum();
}

void append_scalars(std::string& text, const c10::IValue& value) {
  if (value.isInt() || value.isBool()) {
    codec::write(text, value.isInt() ? value.toInt() : int64_t{value.toBool()});
  } else if (value.isScalar()) {
    const c10::complex<double> number = value.toScalar().toComplexDouble();
    codec::write(text, number.real());
    codec::write(text, number.imag());
  } else if (value.isString()) {
    text += value.toStringRef();
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) append_scalars(text, item);
  }
}

}  // namespace

at::Tensor digest_of(const at::Tensor& tensor) {
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  std::array<c10::IValue, 1> read{tensor};
  const TrustedAccess only_read(read);
  if (tensor.numel() == 0) return at::scalar_tensor(0, tensor.options().dtype(at::kLong));
  at::Tensor data = tensor.detach();
  // An expanded mask would take much memory.
  for (int64_t dim = 0; dim < data.dim(); ++dim) {
    if (data.stride(dim) == 0) data = data.narrow(dim, 0, 1);
  }
  data = data.resolve_conj().resolve_neg().contiguous();
  if (data.is_cpu()) return at::scalar_tensor(static_cast<int64_t>(checksum_of(data)), at::kLong);
  return digest_on_device(data.as_strided({data.numel()}, {1}).view(at::kByte));
}

uint64_t digest_of_all(const std::vector<at::Tensor>& tensors) {
  DigestSum sum;
  sum.add_all(tensors);
  return sum.take();
}

std::string name_and_scalars(const Call& call) {
  std::string text = call.name();
  for (const c10::IValue& argument : call.arguments()) append_scalars(text, argument);
  return text;
}

void DigestSum::add(uint64_t hash, uint64_t place) {
  const std::array both{hash, place};
  total_ += checksum(both.data(), sizeof(both));
}

void DigestSum::add(const at::Tensor& digest, uint64_t place) {
  if (digest.is_cpu()) return add(static_cast<uint64_t>(*digest.const_data_ptr<int64_t>()), place);
  if (waiting_.size() == kMostWaitingDigests ||
      (!waiting_.empty() && waiting_.back().device() != digest.device())) {
    start_reading();
  }
  waiting_.push_back(digest);
  places_.push_back(place);
}

void DigestSum::add_all(const std::vector<at::Tensor>& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i)
    add(digest_of(tensors[i]), checksum(concat(i, tensors[i].sizes())));
}

void DigestSum::start_reading() {
  if (waiting_.empty()) return;
  const Unintercepted plain;
  reading_.emplace_back(AsyncRead(at::stack(std::exchange(waiting_, {}))),
                        std::exchange(places_, {}));
}

uint64_t DigestSum::take() {
  start_reading();
  for (const auto& [hashes, places] : std::exchange(reading_, {})) {
    const auto* hash = hashes.get().const_data_ptr<int64_t>();
    for (const uint64_t place : places) add(static_cast<uint64_t>(*hash++), place);
  }
  return std::exchange(total_, 0);
}

}  // namespace aliquot
