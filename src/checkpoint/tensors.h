// Between torch's tensors and those of files.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint/reader.h"
#include "io/weight_files.h"
#include "memory/named_tensors.h"

namespace aliquot {

/// Plain data as JSON, in which `{"$tensor": name}` stands for one of `tensors`. Each language
/// turns its own objects into these. An empty `json` means that there is none.
struct Document {
  std::string json;
  NamedTensors tensors = {};
};

/// Between torch's dtypes and safetensors'. Each throws, naming `what`, for one the other lacks.
std::string dtype_name(at::ScalarType type, const std::string& what);
at::ScalarType scalar_type(const std::string& dtype, const std::string& what);

/// The `TensorType::order` in which a dense tensor lies in memory.
Shape memory_order(const at::Tensor& tensor);

/// The tensor flattened in `order`: a view, if it lies in that order already.
at::Tensor flat_in_order(const at::Tensor& tensor, const Shape& order);

/// Memory for one chunk after another, as it is or upcast to twice the size. The heap would not
/// reuse the memory of a new tensor for each.
class Scratch {
 public:
  Scratch();
  at::Tensor view(int64_t count, at::ScalarType type) const {
    return bytes_.view(type).narrow(0, 0, count);
  }

 private:
  at::Tensor bytes_;
};

/// A tensor that is read a range at a time.
struct Source {
  /// For errors.
  std::string name;
  TensorType type;
  std::function<void(Range, void* out)> read;

  /// One of `chunks`, as a view of `scratch`.
  at::Tensor chunk(Range range, const Scratch& scratch) const;
  /// A new tensor on the CPU.
  at::Tensor whole() const;
  /// This tensor with its elements counted in `order`. Reads all of it now if that is a new order.
  Source in_order(const Shape& order) const;
  /// `range` in parts of at most `kSliceBytes`.
  std::vector<Range> chunks(Range range) const {
    return split(range, kSliceBytes / type.element_bytes());
  }
};

Source source_of(Reader& reader, const std::string& key);
Source source_of(const FileTensor& tensor);
Source source_of(const std::string& name, const at::Tensor& tensor, const Shape& order = {});

/// `source` with `function`, which works element by element and gives a `type`, applied to it.
Source mapped(const Source& source, at::ScalarType type,
              std::function<at::Tensor(const at::Tensor&)> function);
Source cast(const Source& source, at::ScalarType type);

/// Without `large`, the document lacks the tensors that have dimensions.
Document read_document(Reader& reader, const std::string& key, bool large = true);

}  // namespace aliquot
