// What a stage tells the later ones of each operator that it ran, so that they can pass over it.
//
// They give the program *phantoms*: tensors with the right type, shape and strides, and no memory.
// Numbers that the program read, as with `item()`, are told as they were. So shapes and branches
// may change with every micro-batch and depend on the data, and no operator needs a meta kernel.
#pragma once

#include "pipeline/program_call.h"

namespace aliquot {

struct Geometry {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;

  auto fields() { return std::tie(sizes, strides, offset); }
  bool operator==(const Geometry&) const = default;
};

Geometry geometry_of(const at::Tensor& tensor);

/// One staged operator. It refers to tensors by number: the operands, and then `made`.
struct Utterance {
  /// A tensor that is no view, or an operand as the operator left it.
  struct Form {
    Geometry geometry;
    at::ScalarType type = at::kFloat;
    bool on_cpu = true;
    bool requires_grad = false;
    bool conjugated = false;
    /// The tensor whose storage it has, or -1 for a new one of `bytes`.
    int on = -1;
    int64_t bytes = 0;
    /// Those bytes, if they travel inline.
    std::string contents = {};

    auto fields() {
      return std::tie(geometry, type, on_cpu, requires_grad, conjugated, on, bytes, contents);
    }
  };

  struct Result {
    enum class Kind : uint8_t {
      kNone,
      kUndefined,
      kTensor,
      kView,
      kList,
      kInt,
      kBool,
      kDouble,
      kComplex
    };

    Kind kind = Kind::kNone;
    /// The tensor, how many results that follow make up the list, or the value.
    int64_t number = 0;
    double real = 0;
    double imaginary = 0;
    Geometry view = {};

    auto fields() { return std::tie(kind, number, real, imaginary, view); }
  };

  /// Shows a rank whose program has gone another way.
  uint64_t signature = 0;
  std::vector<Form> written = {};
  std::vector<Form> made = {};
  std::vector<Result> results = {};
  /// The generator's state after it, if it was the stage's last to draw from that.
  std::string random = {};
  /// If it was the first to, and that is the program's own: a checksum of the state before it.
  uint64_t random_start = 0;

  auto fields() { return std::tie(signature, written, made, results, random, random_start); }
};

/// One stage's part.
struct Chapter {
  std::vector<Utterance> operators;
  /// How many tensors had been given numbers when it ended.
  int roots = 0;

  auto fields() { return std::tie(operators, roots); }
};

using Transcript = std::vector<Chapter>;

/// Of the call's name, its settings and its operands' shapes. `place` gives an operand's number in
/// this run, or -1 if it is not staged; numbers and indices that are not are part of it.
uint64_t signature_of(const Call& call, const ProgramCall& called,
                      const std::function<int64_t(const ProgramCall::Operand&)>& place);

/// After the call has run. Gives the tensors that it made, but for views.
std::vector<at::Tensor> describe_results(const Call& call, const ProgramCall& called,
                                         Utterance& utterance);

/// In place of running the call; gives the same. `device` is the model's. `adopt` is given each
/// tensor that it makes, and whether that needs a history; and each operand that comes to need one.
std::vector<at::Tensor> imitate_results(Call& call, const ProgramCall& called,
                                        const Utterance& utterance, at::Device device,
                                        const std::function<void(const at::Tensor&, bool)>& adopt);

/// Takes away its memory.
void make_phantom(const c10::Storage& storage);

/// The tensor that autograd takes it for a view of, or itself.
inline at::Tensor root_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

std::string bytes_as_text(const at::Tensor& contiguous);
at::Tensor tensor_of(const std::string& bytes);

}  // namespace aliquot
