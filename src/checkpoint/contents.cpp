#include "checkpoint/contents.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

#include "base/error.h"

namespace aliquot {

at::Tensor Contents::Part::copy_to(void* out) const {
  at::Tensor target = at::from_blob(out, {range.size()}, at::TensorOptions(type()));
  if (!values.rest.defined()) return target.copy_(values.narrow);
  if (!values.narrow.is_cpu()) return target.copy_(widen(values));
  sum({target}, {{values}});
  return target;
}

void Contents::add_parts(const std::string& key, int64_t begin, const Values& values) {
  const Part all{{key, {0, values.narrow.numel()}}, values};
  const int64_t most = kSliceBytes / static_cast<int64_t>(c10::elementSize(all.type()));
  for (const Range range : split(all.range, most)) {
    parts_.push_back({{key, range.shifted(begin)}, values.part(range)});
  }
}

void Contents::add_shards(const std::string& key, const Store& store, Plane plane, int parameter,
                          const Shape& order) {
  const Layout& layout = store.layout();
  const Layout::Parameter& entry = layout.parameters()[parameter];
  const bool wide = plane == Plane::kWeights && store.has(Plane::kWeightsRest, entry.unit);
  divided_[key] = {dtype_name(wide ? at::kFloat : store.type(plane, entry.unit), key), entry.shape,
                   order};
  for (const int span : entry.spans) {
    const Range piece = layout.piece(span, store.rank());
    if (piece.empty()) continue;
    add_parts(key, piece.begin - entry.range.begin,
              store.values(plane, wide, layout.spans()[span].bucket, piece));
  }
}

void Contents::add_tensor(const std::string& key, const at::Tensor& tensor, const Shape& order) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    fail("'", key, "' is not a plain dense tensor with values, so it cannot be saved");
  }
  const TensorType type{dtype_name(tensor.scalar_type(), key), tensor.sizes().vec(), order};
  if (!own_.emplace(key, type).second) fail("two tensors would be saved as '", key, "'");
  add_parts(key, 0, {flat_in_order(tensor.detach().resolve_conj().resolve_neg(), order)});
}

void Contents::add_document(const std::string& key, const Document& document) {
  if (document.json.empty()) return;
  const at::Tensor text = at::empty({std::ssize(document.json)}, at::kByte);
  std::memcpy(text.data_ptr(), document.json.data(), document.json.size());
  add_tensor(key, text);
  for (const auto& [name, tensor] : document.tensors) {
    const bool dense = tensor.layout() == at::kStrided && !tensor.is_nested() &&
                       tensor.is_non_overlapping_and_dense();
    add_tensor(concat(key, "/", name), tensor, dense ? memory_order(tensor) : Shape());
  }
}

void Contents::copy_aside(const Store& store) {
  constexpr int64_t kAlignment = 64;
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += round_up(part.bytes(), kAlignment);
  // A model's ledger counts the memory of its own device.
  const auto ledger = store.device().is_cpu() ? store.ledger() : std::make_shared<Ledger>();
  copy_ = allocate(*ledger, Kind::kBuffers, bytes, at::kByte, at::kCPU);
  auto* next = static_cast<std::byte*>(copy_.tensor.data_ptr());
  for (Part& part : parts_) {
    part.values = {part.copy_to(next)};
    next += round_up(part.bytes(), kAlignment);
  }
}

std::vector<OutgoingSlice> Contents::slices() const {
  std::vector<OutgoingSlice> slices;
  slices.reserve(parts_.size());
  for (const Part& part : parts_) {
    slices.push_back(
        {{part.key, part.range}, [&part](void* scratch) {
           const bool ready = part.values.narrow.is_cpu() && !part.values.rest.defined();
           return (ready ? part.values.narrow : part.copy_to(scratch)).const_data_ptr();
         }});
  }
  return slices;
}

}  // namespace aliquot
