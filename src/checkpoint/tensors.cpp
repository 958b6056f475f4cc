#include "checkpoint/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>

#include <cstring>

#include "base/error.h"
#include "checkpoint/base_files.h"
#include "memory/buffer.h"

namespace aliquot {
namespace {

constexpr auto kDtypes = std::to_array<std::pair<at::ScalarType, std::string_view>>(
    {{at::kBool, "BOOL"},
     {at::kByte, "U8"},
     {at::kChar, "I8"},
     {at::kShort, "I16"},
     {at::kUInt16, "U16"},
     {at::kInt, "I32"},
     {at::kUInt32, "U32"},
     {at::kLong, "I64"},
     {at::kUInt64, "U64"},
     {at::kFloat8_e4m3fn, "F8_E4M3"},
     {at::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
     {at::kFloat8_e5m2, "F8_E5M2"},
     {at::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
     {at::kFloat8_e8m0fnu, "F8_E8M0"},
     {at::kHalf, "F16"},
     {at::kBFloat16, "BF16"},
     {at::kFloat, "F32"},
     {at::kDouble, "F64"},
     {at::kComplexFloat, "C64"},
     {at::kComplexDouble, "C128"}});

}  // namespace

std::string dtype_name(at::ScalarType type, const std::string& what) {
  for (const auto& [known, name] : kDtypes) {
    if (known == type) return std::string(name);
  }
  fail("'", what, "' is of type ", type, ", which a safetensors file cannot hold");
}

at::ScalarType scalar_type(const std::string& dtype, const std::string& what) {
  for (const auto& [type, name] : kDtypes) {
    if (name == dtype) return type;
  }
  fail("'", what, "' is of type ", dtype, ", which Aliquot cannot read");
}

Shape memory_order(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return {};
  Shape order = plain_order(tensor.dim());
  // The stride of a dimension of one element means nothing.
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) {
    return tensor.size(dim) == 1 ? INT64_MAX : tensor.stride(dim);
  });
  return order;
}

at::Tensor flat_in_order(const at::Tensor& tensor, const Shape& order) {
  return (order.empty() ? tensor : tensor.permute(order)).contiguous().view({-1});
}

Scratch::Scratch() : bytes_(at::empty({2 * kSliceBytes}, at::kByte)) {}

at::Tensor Source::chunk(Range range, const Scratch& scratch) const {
  at::Tensor out = scratch.view(range.size(), scalar_type(type.dtype, name));
  read(range, out.data_ptr());
  return out;
}

at::Tensor Source::whole() const {
  const at::ScalarType dtype = scalar_type(type.dtype, name);
  at::Tensor all = type.order.empty() ? at::empty(type.shape, dtype)
                                      : at::empty_permuted(type.shape, type.order, dtype);
  if (type.count() > 0) read({0, type.count()}, all.data_ptr());
  trim_heap_after(type.bytes());
  return all;
}

Source Source::in_order(const Shape& order) const {
  return order == type.order ? *this : source_of(name, whole(), order);
}

Source source_of(Reader& reader, const std::string& key) {
  if (reader.is_in_base(key)) return base_source(reader, key);
  const auto read = [&reader, key](Range range, void* out) { reader.read({key, range}, out); };
  return {key, reader.type(key), read};
}

Source source_of(const FileTensor& tensor) {
  const TensorType type{tensor.dtype, tensor.shape, tensor.order};
  return {tensor.name, type, [tensor, width = type.element_bytes()](Range range, void* out) {
            tensor.read({range.begin * width, range.end * width}, out);
          }};
}

Source source_of(const std::string& name, const at::Tensor& tensor, const Shape& order) {
  const auto read = [flat = flat_in_order(tensor, order).cpu()](Range range, void* out) {
    const auto* data = static_cast<const std::byte*>(flat.const_data_ptr());
    std::memcpy(out, data + range.begin * flat.itemsize(), range.size() * flat.itemsize());
  };
  return {name, {dtype_name(tensor.scalar_type(), name), tensor.sizes().vec(), order}, read};
}

Source mapped(const Source& source, at::ScalarType type,
              std::function<at::Tensor(const at::Tensor&)> function) {
  const auto read = [source, function = std::move(function)](Range range, void* out) {
    const at::ScalarType from = scalar_type(source.type.dtype, source.name);
    for (const Range piece : split(range, 128 * kKiB)) {
      const at::Tensor given = at::empty({piece.size()}, from);
      source.read(piece, given.data_ptr());
      const at::Tensor result = function(given);
      std::memcpy(static_cast<std::byte*>(out) + (piece.begin - range.begin) * result.itemsize(),
                  result.const_data_ptr(), result.nbytes());
      trim_heap_after(static_cast<int64_t>(given.nbytes() + result.nbytes()));
    }
  };
  return {source.name, {dtype_name(type, source.name), source.type.shape, source.type.order}, read};
}

Source cast(const Source& source, at::ScalarType type) {
  if (scalar_type(source.type.dtype, source.name) == type) return source;
  return mapped(source, type, [type](const at::Tensor& values) { return values.to(type); });
}

Document read_document(Reader& reader, const std::string& key, bool large) {
  Document document{reader.read_text(key)};
  const std::string prefix = key + "/";
  const auto& tensors = reader.manifest().tensors;
  for (auto each = tensors.lower_bound(prefix);
       each != tensors.end() && each->first.starts_with(prefix); ++each) {
    if (!large && !each->second.shape.empty()) continue;
    document.tensors.push_back(
        {each->first.substr(prefix.size()), source_of(reader, each->first).whole()});
  }
  return document;
}

}  // namespace aliquot
