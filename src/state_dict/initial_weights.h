#pragma once

#include "model/state.h"
#include "shard/shards.h"

namespace aliquot {

/// Whether the `weights` option names a checkpoint of ours, or a folder of them.
bool is_checkpoint(const Path& weights);

/// The tensors that the `weights` option names, be they in safetensors files or a checkpoint.
struct WeightSources {
  /// Reads headers alone. `files`, if given, says where the tensors lie.
  explicit WeightSources(const std::string& path, const std::optional<WeightFiles>& files = {});

  /// Null unless it is a checkpoint.
  std::shared_ptr<Reader> reader;
  std::map<std::string, Source> tensors;
};

/// The `weights` option: finds each of the model's tensors in the files, and reads it.
class InitialWeights {
 public:
  /// Reads headers alone. Throws OptionError, listing all that does not fit.
  InitialWeights(const WeightHints& hints, const ParameterTable& table, const std::string& path,
                 const std::vector<std::string>& ignore);

  /// Reads this rank's part of the parameters into the shards, and the buffers aside.
  void read(Shards& shards);
  void write_buffers() const;

  /// By parameter: whether the files have it.
  std::vector<bool> provided;
  /// What the ranks must agree on: which checkpoint it is, and what the files lack.
  std::vector<std::string> fingerprint;

 private:
  struct Found {
    StateEntry entry;
    /// More than one if the files have a tied tensor under several names.
    std::vector<std::function<Source()>> sources;
    at::Tensor value = {};
  };

  WeightSources sources_;
  std::vector<Found> found_;
};

}  // namespace aliquot
