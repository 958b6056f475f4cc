#include "pipeline/operator_log.h"

#include <ATen/ops/empty.h>

#include <set>

#include "base/codec.h"
#include "base/transformed.h"
#include "graph/digest.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

using TensorMeta = OperatorRecord::TensorMeta;
using ResultKind = OperatorRecord::Result::Kind;

constexpr size_t kMostSignedBytes = 256;

TensorMeta tensor_meta_of(const at::Tensor& tensor) {
  return {geometry_of(tensor), tensor.scalar_type(),
          tensor.is_cpu(),     tensor.requires_grad(),
          tensor.is_conj(),    static_cast<int64_t>(tensor.storage().nbytes())};
}

/// Equal for views that show the same elements by the same strides, however they are expanded.
std::pair<int64_t, std::set<std::pair<int64_t, int64_t>>> elements_of_view(
    const at::Tensor& tensor) {
  std::set<std::pair<int64_t, int64_t>> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != 0)
      dims.emplace(tensor.size(dim), tensor.stride(dim));
  }
  return {tensor.storage_offset(), std::move(dims)};
}

struct Describer {
  const ProgramCall& called;
  OperatorRecord& record;
  /// The operands, and then the tensors that the call has made.
  std::vector<at::Tensor> tensors = transformed(called.operands, &ProgramCall::Operand::tensor);

  void add(const c10::IValue& value) {
    auto& results = record.results;
    if (value.isTensor()) {
      results.push_back(describe(value.toTensor()));
    } else if (value.isTensorList()) {
      results.push_back({ResultKind::kList, std::ssize(value.toListRef())});
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isInt()) {
      results.push_back({ResultKind::kScalar, 0, {value.toInt()}});
    } else if (value.isBool()) {
      results.push_back({ResultKind::kScalar, 0, {value.toBool()}});
    } else if (value.isDouble()) {
      results.push_back({ResultKind::kScalar, 0, {value.toDouble()}});
    } else if (value.isComplexDouble()) {
      results.push_back({ResultKind::kScalar, 0, {value.toComplexDouble()}});
    } else if (value.isNone()) {
      results.emplace_back();
    } else {
      refuse_to_split(called.name, " gives a ", value.tagKind(), ", which cannot cross a cut");
    }
  }

  template <class Fits>
  int find(const Fits& fits) const {
    const auto found = std::ranges::find_if(tensors, fits);
    return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
  }

  OperatorRecord::Result describe(const at::Tensor& tensor) {
    if (!tensor.defined()) return {ResultKind::kUndefined};
    if (const int same = find([&](auto& each) { return each.is_same(tensor); }); same >= 0)
      return {ResultKind::kTensor, same};
    if (!(is_plain(tensor) || is_tiled(tensor)) || tensor.is_neg())
      refuse_to_split(called.name, kSpecialResult);
    const auto is_alike = [&](const at::Tensor& other) {
      return other.dtype() == tensor.dtype() && other.is_conj() == tensor.is_conj();
    };
    const at::Tensor base = is_alike(base_of(tensor)) ? base_of(tensor) : tensor;
    const auto is_kin = [&](const at::Tensor& each) {
      return base_of(each).is_same(base) && is_alike(each);
    };
    int viewed = find(is_kin);
    if (std::ranges::count_if(tensors, is_kin) > 1) {
      // As with broadcast_tensors. The gradient must pass through the one that it was made from.
      viewed = find([&](auto& each) {
        return is_kin(each) && elements_of_view(each) == elements_of_view(tensor);
      });
      if (viewed < 0) viewed = find([&](auto& each) { return each.is_same(base); });
      if (viewed < 0)
        refuse_to_split(called.name,
                        " gives a view of one of several views of a tensor; clone them");
    }
    if (viewed < 0) {
      viewed = static_cast<int>(tensors.size());
      make(base);
    }
    if (base.is_same(tensor)) return {ResultKind::kTensor, viewed};
    return {.kind = ResultKind::kView, .number = viewed, .view = geometry_of(tensor)};
  }

  void make(const at::Tensor& base) {
    TensorMeta& meta = record.made.emplace_back(tensor_meta_of(base));
    meta.on = find([&](auto& each) { return storage_id(each) == storage_id(base); });
    if (meta.on < 0 && travels_inline(base) && !is_split(base) && !is_tiled(base)) {
      meta.contents = bytes_as_text(whole_storage(base.storage()));
    }
    tensors.push_back(base);
  }
};

at::Tensor imitate(const TensorMeta& meta, const std::vector<at::Tensor>& tensors,
                   at::Device device) {
  const Unintercepted plain;
  c10::Storage storage;
  if (meta.on >= 0) {
    storage = tensors.at(meta.on).storage();
  } else if (std::ssize(meta.contents) == meta.bytes && meta.on_cpu) {
    storage = tensor_of(meta.contents).storage();
  } else {
    storage = new_storage(meta.bytes, meta.on_cpu ? at::kCPU : device);
    make_placeholder(storage);
  }
  const c10::InferenceMode ordinary(false);
  at::Tensor tensor = at::empty({0}, at::TensorOptions(meta.type).device(storage.device()));
  set_storage(tensor, storage);
  set_geometry(tensor, meta.geometry.sizes, meta.geometry.strides, meta.geometry.offset);
  tensor._set_conj(meta.conjugated);
  return tensor;
}

c10::IValue imitate(std::span<const OperatorRecord::Result>& results,
                    const std::vector<at::Tensor>& tensors) {
  const OperatorRecord::Result& result = results.front();
  results = results.subspan(1);
  switch (result.kind) {
    case ResultKind::kNone:
      return {};
    case ResultKind::kUndefined:
      return at::Tensor();
    case ResultKind::kTensor:
      return tensors.at(result.number);
    case ResultKind::kView:
      return tensors.at(result.number)
          .as_strided(result.view.sizes, result.view.strides, result.view.offset);
    case ResultKind::kScalar:
      return std::visit([](auto scalar) { return c10::IValue(scalar); }, result.scalar.at(0));
    case ResultKind::kList:
      break;
  }
  c10::List<at::Tensor> list;
  for (int64_t i = 0; i < result.number; ++i) list.push_back(imitate(results, tensors).toTensor());
  return list;
}

}  // namespace

std::string bytes_as_text(const at::Tensor& contiguous) {
  return {static_cast<const char*>(contiguous.const_data_ptr()), contiguous.nbytes()};
}

at::Tensor tensor_of(const std::string& bytes) {
  const Unintercepted plain;
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  bytes.copy(static_cast<char*>(tensor.data_ptr()), bytes.size());
  return tensor;
}

void make_placeholder(const c10::Storage& storage) {
  static constexpr const char* kWhy =
      "it reads the memory of a tensor that an earlier stage made, as tolist(), NumPy, printing "
      "and kernels that are not registered with torch.library do; use item() or torch's operators";
  move_memory(new_storage(0, storage.device()), storage);
  lock_storage(storage, std::string(kCannotSplit) + kWhy);
}

uint64_t signature_of(const Call& call, const ProgramCall& called,
                      const std::function<int64_t(const ProgramCall::Operand&)>& place) {
  std::string text = name_and_scalars(call);
  codec::write(text, c10::GradMode::is_enabled());
  for (const ProgramCall::Operand& operand : called.operands) {
    const at::Tensor& tensor = operand.tensor;
    const int64_t number = place(operand);
    codec::write(text, number);
    codec::write(text, tensor.scalar_type());
    codec::write(text, is_recorded(tensor));
    if (!is_plain(tensor) && !is_tiled(tensor)) continue;
    for (const int64_t size : tensor.sizes()) codec::write(text, size);
    // Hosts may round differently, which must not count for a table that each has computed.
    const bool exact = tensor.numel() == 1 || c10::isIntegralType(tensor.scalar_type(), true);
    if (number < 0 && exact && tensor.is_cpu() && tensor.is_contiguous() &&
        !has_descriptor(tensor)) {
      text.append(static_cast<const char*>(tensor.const_data_ptr()),
                  std::min(tensor.nbytes(), kMostSignedBytes));
    }
  }
  return checksum(text);
}

std::vector<at::Tensor> describe_results(const Call& call, const ProgramCall& called,
                                         OperatorRecord& record) {
  for (const auto& [tensor, written] : called.operands) {
    if (written) record.written.push_back(tensor_meta_of(tensor));
  }
  Describer describer{called, record};
  for (const c10::IValue& result : call.results()) describer.add(result);
  return {describer.tensors.begin() + std::ssize(called.operands), describer.tensors.end()};
}

std::vector<at::Tensor> imitate_results(Call& call, const ProgramCall& called,
                                        const OperatorRecord& record, at::Device device,
                                        BaseTensors& bases) {
  auto after = record.written.begin();
  for (const auto& [tensor, written] : called.operands) {
    if (!written) continue;
    const TensorMeta& meta = *after++;
    if (c10::IntArrayRef(meta.geometry.sizes) != tensor.sizes()) {  // As `out=` resizes.
      make_placeholder(tensor.storage());
      tensor.storage().set_nbytes(meta.bytes);
      set_geometry(tensor, meta.geometry.sizes, meta.geometry.strides, meta.geometry.offset);
    }
    if (meta.requires_grad && !tensor.requires_grad()) {
      bases.adopt(base_of(tensor));
      // Its views then take up that history.
      increment_version(tensor);
    }
  }
  std::vector<at::Tensor> tensors = transformed(called.operands, &ProgramCall::Operand::tensor);
  for (const TensorMeta& meta : record.made) {
    tensors.push_back(imitate(meta, tensors, device));
    bases.add(tensors.back());
    if (meta.requires_grad) bases.adopt(tensors.back());
  }
  torch::jit::Stack imitated;
  for (std::span results(record.results); !results.empty();)
    imitated.push_back(imitate(results, tensors));
  call.finish(std::move(imitated));
  return {tensors.begin() + std::ssize(called.operands), tensors.end()};
}

}  // namespace aliquot
