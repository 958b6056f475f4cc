// What a checkpoint holds. docs/checkpoint-format.md gives the format.
#pragma once

#include <optional>
#include <tuple>

#include "io/safetensors.h"

namespace aliquot {

/// The latest that can be read.
inline constexpr int kFormat = 2;
inline constexpr const char* kManifestName = "manifest.json";

/// 0, 1, 2..., which an empty `TensorType::order` stands for.
Shape plain_order(size_t dimensions);

/// A whole tensor, whose slices may lie in any of the files.
struct TensorType {
  /// A safetensors dtype, or "C128".
  std::string dtype;
  Shape shape;
  /// Offsets count through the dimensions in this order, the last fastest. Empty for 0, 1, 2...
  Shape order = {};

  auto fields() { return std::tie(dtype, shape, order); }
  int64_t count() const { return count_elements(shape).value(); }
  int64_t element_bytes() const { return dtype == "C128" ? 16 : bits_of_dtype(dtype) / 8; }
  int64_t bytes() const { return count() * element_bytes(); }
};

/// The first `saves` checkpoints that one model wrote after it was prepared, or last loaded.
struct SaveRun {
  /// The id of the run's first checkpoint.
  std::string id;
  int64_t saves = 0;
};

/// The runs that led to a checkpoint, oldest first. It is itself the last save of the last.
using Lineage = std::vector<SaveRun>;

/// Whether `lineage` has all the saves of `run`.
bool includes_run(const Lineage& lineage, const SaveRun& run);

struct Manifest {
  struct RankFile {
    int64_t bytes = 0;
    std::string header_checksum;
  };

  /// A tensor of the model's state_dict.
  struct Entry {
    /// Several if it is tied.
    std::vector<std::string> names;
    bool parameter = false;
    bool requires_grad = false;
    /// A step has changed it, in this job or one that it resumes.
    bool stepped = false;
    bool keep_fp32 = false;
    /// A parameter that the model leaves out of its state_dict.
    bool hidden = false;
    /// Its dtype is a floating-point one, but its bytes are quantized codes, and are never cast.
    bool packed = false;

    bool trainable() const { return requires_grad || stepped; }
    std::string key() const { return "model/" + names.front(); }
  };

  struct Optimizer {
    std::string name;
    /// Each parameter by its first name.
    std::vector<std::vector<std::string>> groups;
  };

  struct Progress {
    int64_t steps = 0;
    int64_t skipped_steps = 0;
    int64_t skipped_in_a_row = 0;
    int64_t loss_scale_log2 = 0;
    int64_t clean_steps = 0;
    /// Optimizers' steps that `steps` leaves out, as they shared another optimizer's gradients.
    int64_t shared_steps = 0;
  };

  /// See [Note: a base].
  struct Base {
    struct Tensor {
      TensorType type;
      std::string checksum;
      /// Of an fp32 tensor's cast to bf16, for a job that resumes in that. Otherwise empty.
      std::string bf16_checksum;
      /// In the base's files. Empty if it is not just a cast of a tensor there.
      std::string name;
    };

    /// Empty if the model came from no files.
    std::string path;
    /// By key.
    std::map<std::string, Tensor> tensors = {};
  };

  /// Drawn anew for each save, and repeated in its files.
  std::string id;
  int64_t unix_time = 0;
  int64_t stage = 0;
  std::string precision;
  Progress progress = {};
  /// By rank.
  std::vector<RankFile> files = {};
  std::vector<Entry> model = {};
  std::vector<Optimizer> optimizers = {};
  std::map<std::string, TensorType> tensors = {};
  /// Empty in a checkpoint of the first release.
  Lineage lineage = {};
  Base base = {};

  /// The earliest that can describe it, so that earlier releases open what they can.
  int format() const { return base.tensors.empty() ? 1 : 2; }
  /// Of a key in `tensors` or in the base.
  const TensorType& type(const std::string& key) const {
    return base.tensors.contains(key) ? base.tensors.at(key).type : tensors.at(key);
  }
  /// The run that ends with this checkpoint.
  SaveRun origin() const { return lineage.empty() ? SaveRun{id, 1} : lineage.back(); }
  /// By key.
  std::map<std::string, Shape> parameter_shapes() const;
};

/// The keys of the documents that a checkpoint may have beside the model's tensors.
namespace keys {

inline constexpr const char* kModules = "modules";
inline constexpr const char* kHub = "hub";
inline std::string settings(size_t optimizer) {
  return "settings/" + std::to_string(optimizer);
}
inline std::string state(const std::string& parameter) {
  return "state/" + parameter;
}
inline std::string gradient(const std::string& parameter) {
  return "gradient/" + parameter;
}
inline std::string of_rank(int rank, const char* what) {
  return "rank/" + std::to_string(rank) + "/" + what;
}

}  // namespace keys

std::string format_manifest(const Manifest& manifest);

/// Throws, naming `path`, if the text is damaged, inconsistent or of a later format.
Manifest parse_manifest(std::string_view text, const Path& path);
Manifest read_manifest(const Path& checkpoint);
/// Gives nothing where `read_manifest` would throw.
std::optional<Manifest> try_read_manifest(const Path& checkpoint);

}  // namespace aliquot
