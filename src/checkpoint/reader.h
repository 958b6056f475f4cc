#pragma once

#include <set>

#include "checkpoint/rank_file.h"

namespace aliquot {

/// Told how many bytes are done, of how many. It may throw to stop the work.
using OnProgress = std::function<void(int64_t done, int64_t total)>;

/// Reads any range of a checkpoint's tensors, however they were divided when it was saved. Every
/// byte is checked, and an error names the file at fault.
class Reader {
 public:
  /// Opens files as it needs them, from `first_rank`'s on: that one is enough for the same layout.
  explicit Reader(Path checkpoint, int first_rank = 0)
      : path_(std::move(checkpoint)), manifest_(read_manifest(path_)), first_rank_(first_rank) {}

  const Path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }
  bool has(const std::string& key) const { return manifest_.tensors.contains(key); }
  /// `source_of` reads such a key, and this class does not.
  bool is_in_base(const std::string& key) const { return manifest_.base.tensors.contains(key); }
  const TensorType& type(const std::string& key) const;

  void read(const Slice& wanted, void* out);
  /// All of a tensor of bytes; empty if there is none.
  std::string read_text(const std::string& key);

  /// Throws now if reading `wanted` would.
  void check(const std::vector<Slice>& wanted);
  /// Checks the sizes and headers of every `step`th file from `first`. Once all files have been
  /// checked, the manifest's shapes are known to be no larger than the files.
  void check_headers(int first = 0, int step = 1);
  /// Checks every byte of every `step`th file from `first`.
  void check_files(int first = 0, int step = 1, const OnProgress& progress = nullptr);

 private:
  using Slices = std::vector<const StoredSlice*>;

  const File& file(int rank);
  void index(int rank);
  Slices find(const Slice& wanted);
  void read_slice(const StoredSlice& slice, void* out);
  void check_slices(Slices slices, const OnProgress& progress);

  Path path_;
  Manifest manifest_;
  std::map<int, File> open_;
  std::set<int> indexed_;
  int first_rank_;
  /// By key, then by where they end.
  std::map<std::string, std::map<int64_t, StoredSlice>> slices_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kSliceBytes);
  const StoredSlice* buffered_ = nullptr;
};

/// Whether the sizes and headers of a checkpoint's files are right, and with `every_byte` the data.
bool passes_check(const Path& checkpoint, bool every_byte);
/// Checks every byte of the newest checkpoint in `folder`, and says in a few lines what it holds.
std::string verify(const Path& folder, const OnProgress& progress);

/// The end of a message on a damaged checkpoint: names the first of `older` that `is_sound`.
std::string advise_on_damage(const std::vector<Path>& older,
                             const std::function<bool(const Path&)>& is_sound);
/// Runs `body`, which reads `checkpoint`. If it throws, the error names an older, sound checkpoint.
void with_advice(const Path& checkpoint, const std::function<void()>& body);

}  // namespace aliquot
