#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "checkpoint/tensors.h"
#include "graph/recorded_call.h"

namespace aliquot {

/// Records a model's construction, and replays only the calls that made one storage's contents.
///
/// A random operator may be recorded without being run. The generator then cannot advance as it
/// would have, so it is put in a *marker* state that stands for "after that operator". Replay finds
/// the true states in turn, so the values are those that eager initialisation would have given.
class Tape {
 public:
  /// The contents of a storage after a step. With no step they are its source's, or zeros.
  struct Version {
    int storage = -1;
    int step = -1;

    bool operator<(const Version& other) const {
      return storage != other.storage ? storage < other.storage : step < other.step;
    }
  };

  /// Where a step gets one of its inputs. If `version` names no storage, the step keeps a copy.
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

  using Contents = std::map<Version, c10::Storage>;

  int new_storage_number() { return storages_++; }
  /// What `storage` holds before any step writes it.
  void set_source(int storage, Source source) { sources_[storage] = std::move(source); }
  /// `version` as `like` sees it, if it is a source that steps have only copied and cast.
  std::optional<Source> source_of(Version version, const at::Tensor& like) const;
  /// Replaying one of `versions` makes them all, and keeps the others until the next replay.
  void join(const std::vector<Version>& versions) {
    for (const Version& version : versions) joined_[version] = versions;
  }

  /// Before the operator runs, or in its place if `skipped`. `operands` has one for each tensor.
  /// Gives the step's number.
  int record(const Call& call, std::vector<Operand> operands, bool skipped);
  /// `storages` has the storage number of each tensor that the step returns; -1 if it is not new.
  void set_results(int step, std::vector<int> storages) {
    steps_[step].results = std::move(storages);
  }

  /// A new storage with the contents of `version`, and the size and device of `like`.
  c10::Storage replay(Version version, const c10::Storage& like, Fidelity fidelity);
  /// What `wanted` would have held if `origin` had held `contents`.
  Contents replay_from(Version origin, c10::Storage contents, const std::vector<Version>& wanted);
  /// Whether some of `wanted` were computed from `origin`, with no number read on the way, by which
  /// the program could have chosen its later calls.
  bool follows_from(Version origin, const std::vector<Version>& wanted) const;

  /// Before a random operator really runs: makes the state of its generator, if any, the true one.
  void catch_up(std::optional<at::Generator> generator);
  /// Replaces every generator's marker by its true state.
  void catch_up_all() {
    for (const at::Generator& generator : marked_) catch_up(generator);
  }
  /// Roughly how many random numbers the skipped operators would have drawn.
  int64_t skipped_draws() const { return skipped_draws_; }

 private:
  struct Step {
    RecordedCall call;
    std::vector<Operand> operands;
    bool gives_number;
    std::vector<int> results = {};
    /// The step whose marker the generator held before this one, or -1 if it held a true state.
    int draws_after = -1;
    /// The generator's true state after this step, once a replay has found it.
    std::optional<at::Generator> true_end = std::nullopt;
  };

  /// The step whose marker `generator` holds, or -1.
  int marked_step(const at::Generator& generator) const;
  /// Replays the steps of `wanted`, and those that they depend on for what `live` lacks.
  Contents run_up_to(const std::vector<Version>& wanted, Fidelity fidelity, Contents live = {});
  void run(int number, Contents& live);
  c10::Storage first_contents(int storage, const c10::Storage& like) const;

  std::vector<Step> steps_;
  int storages_ = 0;
  std::unordered_map<int, Source> sources_;
  std::map<Version, std::vector<Version>> joined_;
  /// What the last replay made beside what it was asked for.
  Contents spare_;
  Fidelity spare_fidelity_ = Fidelity::kExact;
  int64_t skipped_draws_ = 0;
  /// The step of each marker, by the marker's checksum.
  std::unordered_map<uint64_t, int> markers_;
  std::vector<at::Generator> marked_;
};

}  // namespace aliquot
