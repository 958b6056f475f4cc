#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>

#include "internals/arguments.h"

namespace aliquot {

/// Records operators, and runs again just those that made some storage's contents.
///
/// A random operator may be recorded without being run. The generator then cannot move as it would
/// have, so it is put in a marker state that stands for "after that operator". Replaying finds the
/// true states in turn, so the numbers are those that running everything at once would have given.
class Tape {
 public:
  /// What a storage held after a step; or, with no step, before any: zeros.
  struct Version {
    int storage = -1;
    int step = -1;
  };

  /// How a step comes by one of its tensors. With no storage, the step keeps a copy.
  struct Operand {
    Version version = {};
    /// The step writes all of the storage, and reads none.
    bool overwritten = false;
    /// The step keeps the tensor itself and no copy, as nothing will write it.
    bool borrowed = false;
  };

  /// How far replaying goes to get plain PyTorch's random numbers. kQuick skips the operators that
  /// only moved the generator, and gives other numbers of the same distribution.
  enum class Fidelity : uint8_t { kExact, kQuick };

  int new_storage_number() { return storages_++; }

  /// Before the operator runs, or in its place if `skipped`. `operands` has one for each tensor.
  /// Gives the step's number.
  int record(const c10::OperatorHandle& op, Arguments arguments, std::vector<Operand> operands,
             bool skipped);
  /// The storage that each tensor that the step returns is in; -1 if it is not a new one.
  void set_results(int step, std::vector<int> storages) {
    steps_[step].results = std::move(storages);
  }

  /// A new storage with those contents.
  c10::Storage replay(Version version, const c10::Storage& like, Fidelity fidelity);

  /// Before a random operator really runs: makes its generator's state the true one.
  void catch_up(const c10::OperatorHandle& op, Arguments arguments);
  void catch_up_all();
  /// How many random numbers it has put off drawing, roughly.
  int64_t skipped_draws() const { return skipped_draws_; }

 private:
  struct Draw {
    at::Generator generator;
    at::Tensor seen;
    /// The step that `seen` is the marker of, or -1 if it is a true state.
    int after = -1;
    at::Tensor true_end = {};
  };

  struct Step {
    c10::OperatorHandle op;
    /// Its tensors have their shapes, and storages of the right sizes that have no memory.
    std::vector<c10::IValue> arguments;
    std::vector<Operand> operands;
    caffe2::TypeMeta default_dtype;
    std::optional<Draw> draw = std::nullopt;
    std::vector<int> results = {};
  };

  using Live = std::unordered_map<int, c10::Storage>;

  int marked_step(const at::Tensor& state) const;
  void catch_up(at::Generator generator);
  /// Runs `last` and all that it needs. Of the storages, gives at least `kept`.
  Live run_up_to(int last, int kept, Fidelity fidelity);
  void run(Step& step, Live& live);

  std::vector<Step> steps_;
  int storages_ = 0;
  int64_t skipped_draws_ = 0;
  /// By the checksum of a marker state.
  std::unordered_map<uint64_t, int> markers_;
  std::vector<at::Generator> marked_;
};

}  // namespace aliquot
