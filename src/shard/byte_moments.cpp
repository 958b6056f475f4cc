#include "shard/byte_moments.h"

#include "kernels/formats.h"

namespace aliquot {

at::Tensor moment_from_bytes(int moment, const at::Tensor& bytes) {
  const at::Tensor here = bytes.cpu();
  at::Tensor values = here.new_empty({here.numel()}, at::kFloat);
  auto* from = here.data_ptr<uint8_t>();
  auto* to = values.data_ptr<float>();
  for (int64_t i = 0, size = here.numel(); i < size; ++i) {
    to[i] = moment == 0 ? formats::FirstByte{from}.load(i) : formats::SecondByte{from}.load(i);
  }
  return values;
}

at::Tensor moment_to_bytes(int moment, const at::Tensor& values) {
  const at::Tensor here = values.cpu().to(at::kFloat).contiguous();
  at::Tensor bytes = here.new_empty({here.numel()}, at::kByte);
  const auto* from = here.const_data_ptr<float>();
  auto* to = bytes.data_ptr<uint8_t>();
  for (int64_t i = 0, size = here.numel(); i < size; ++i) {
    if (moment == 0) {
      formats::FirstByte{to}.store(i, from[i], formats::kEvenChance);
    } else {
      formats::SecondByte{to}.store(i, from[i], formats::kEvenChance);
    }
  }
  return bytes;
}

}  // namespace aliquot
