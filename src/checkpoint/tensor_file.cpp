#include "checkpoint/tensor_file.h"

#include <ATen/ops/isinf.h>

#include "base/error.h"

namespace aliquot {
namespace {

at::Tensor convert(const at::Tensor& saved, const Output& output, const Scratch& scratch) {
  if (saved.scalar_type() == output.type) return saved;
  at::Tensor converted = scratch.view(saved.numel(), output.type).copy_(saved);
  const bool may_overflow =
      output.type == at::kHalf &&
      !std::isfinite(converted.max().item<double>() - converted.min().item<double>());
  if (may_overflow && !at::isinf(converted).equal(at::isinf(saved))) {
    fail("'", output.names.front(), "' has numbers too large for fp16; use bf16 or fp32");
  }
  return converted;
}

}  // namespace

int64_t write_tensor_file(std::vector<Output> outputs, std::map<std::string, std::string> metadata,
                          const Path& path, const OnProgress& progress) {
  // The format allows no padding, so this is what keeps every tensor aligned.
  std::ranges::stable_sort(outputs, std::greater(),
                           [](const Output& each) { return c10::elementSize(each.type); });
  SafetensorsHeader header{{}, std::move(metadata)};
  for (const Output& output : outputs) {
    for (const std::string& name : output.names) {
      header.tensors.push_back({name, dtype_name(output.type, name), output.source.type.shape});
    }
  }
  const std::string start = header.lay_out();
  const int64_t total = header.tensors.back().bytes.end;
  NewFile file(path, total);
  int64_t done = std::ssize(start);
  file.write(0, start.data(), done);
  const std::array<Scratch, 2> scratch;
  auto first = header.tensors.begin();
  for (const Output& output : outputs) {
    const auto last = first + std::ssize(output.names);
    const Source source = output.source.in_order({});
    for (const Range range : source.chunks({0, source.type.count()})) {
      const at::Tensor chunk = convert(source.chunk(range, scratch[0]), output, scratch[1]);
      const int64_t bytes = range.size() * chunk.element_size();
      for (auto each = first; each != last; ++each, done += bytes) {
        file.write(each->bytes.begin + range.begin * chunk.element_size(), chunk.data_ptr(), bytes);
      }
      if (progress) progress(done, total);
    }
    first = last;
  }
  file.finish();
  return total;
}

}  // namespace aliquot
