// [Note: the operator log]
// A stage sends the later ones a record of each operator that it ran, so that they can skip it.
//
// For a skipped operator's results the program gets *placeholders*: tensors with the right dtype,
// shape and strides, and no memory. Scalars that the program read, as with `item()`, are recorded.
// So shapes and branches may change with every micro-batch and depend on the data, and no operator
// needs a meta kernel.
#pragma once

#include <variant>

#include "comm/tensors.h"
#include "pipeline/base_tensors.h"
#include "pipeline/program_call.h"
#include "tensor/geometry.h"

namespace aliquot {

/// One staged operator. It refers to tensors by index: the operands first, and then `made`.
struct OperatorRecord {
  /// The metadata of a result that is no view, or of an operand as the operator left it.
  struct TensorMeta {
    Geometry geometry;
    at::ScalarType type = at::kFloat;
    bool on_cpu = true;
    bool requires_grad = false;
    bool conjugated = false;
    int64_t bytes = 0;
    /// The index of the tensor whose storage this shares, or -1 for a new storage of `bytes`.
    int on = -1;
    /// The storage's data, if `travels_inline`.
    std::string contents = {};

    auto fields() {
      return std::tie(geometry, type, on_cpu, requires_grad, conjugated, on, bytes, contents);
    }
  };

  struct Result {
    enum class Kind : uint8_t { kNone, kUndefined, kTensor, kView, kList, kScalar };

    Kind kind = Kind::kNone;
    /// By `kind`: a tensor's index, or the length of the list that follows.
    int64_t number = 0;
    /// Empty unless it is a kScalar, to keep the log small.
    std::vector<std::variant<int64_t, bool, double, c10::complex<double>>> scalar = {};
    Geometry view = {};

    auto fields() { return std::tie(kind, number, scalar, view); }
  };

  /// From `signature_of`. A mismatch shows that a rank's program has diverged.
  uint64_t signature = 0;
  std::vector<TensorMeta> written = {};
  std::vector<TensorMeta> made = {};
  std::vector<Result> results = {};
  /// The generator's state after the operator, if this was the stage's last draw from it.
  std::string random = {};
  /// A checksum of the state before the stage's first draw from a generator that the program owns.
  uint64_t random_start = 0;

  auto fields() { return std::tie(signature, written, made, results, random, random_start); }
};

/// A storage that a stage's context-parallel ranks share, of which each exposes its part.
struct SharedStorage {
  int number = 0;
  /// Of that part.
  TensorHeader local;
  Split split;

  auto fields() { return std::tie(number, local, split); }
};

/// The records of one stage's operators, in order.
struct StageLog {
  std::vector<OperatorRecord> operators;
  /// How many bases had been numbered when the stage ended.
  int bases = 0;

  std::vector<SharedStorage> shared = {};

  auto fields() { return std::tie(operators, bases, shared); }
};

using OperatorLog = std::vector<StageLog>;

/// A hash of the call's name, scalar arguments and operand shapes. `place` gives an operand's
/// number in this run, or -1 if it is not staged; the values of unstaged scalars and indices are
/// hashed too.
uint64_t signature_of(const Call& call, const ProgramCall& called,
                      const std::function<int64_t(const ProgramCall::Operand&)>& place);

/// Fills in `record` after the call has run. Gives the tensors that the call made, but for views.
std::vector<at::Tensor> describe_results(const Call& call, const ProgramCall& called,
                                         OperatorRecord& record);

/// Finishes the call with placeholders from `record`, and gives those that are no views. `device`
/// is the model's. They are added to `bases`, as is each operand that comes to require a gradient.
std::vector<at::Tensor> imitate_results(Call& call, const ProgramCall& called,
                                        const OperatorRecord& record, at::Device device,
                                        BaseTensors& bases);

/// Frees the memory of `storage`, and makes raw reads of it throw.
void make_placeholder(const c10::Storage& storage);

std::string bytes_as_text(const at::Tensor& contiguous);
at::Tensor tensor_of(const std::string& bytes);

}  // namespace aliquot
