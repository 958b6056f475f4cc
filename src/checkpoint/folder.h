// A folder of checkpoints, each a numbered folder of its own. One is finished once it has a
// manifest, which is the last file to be written and the first to be removed.
#pragma once

#include "checkpoint/manifest.h"

namespace aliquot {

/// The finished checkpoints in `folder`, newest first; or `folder` itself, if it is one.
std::vector<Path> find_checkpoints(const Path& folder);
/// The first of them. Throws if there is none.
Path newest_checkpoint(const Path& folder);
/// Those that lie beside `checkpoint` and came before it, newest first.
std::vector<Path> older_checkpoints(const Path& checkpoint);

/// One rank's claim on an unfinished checkpoint. While any lasts, no save takes it for debris.
class Claim {
 public:
  /// Clears the debris of earlier saves in `folder`, and starts the next checkpoint.
  static Claim start(const Path& folder);
  /// Joins one that another rank has started.
  explicit Claim(Path checkpoint);
  Claim(Claim&&) = default;
  ~Claim();

  const Path& path() const { return path_; }

  bool has_all_files(int ranks) const;
  /// Writes the manifest, unless a rank has, then removes all but the newest `keep` checkpoints.
  /// Several ranks may do this at once.
  void finish(Manifest manifest, std::optional<int64_t> keep) const;
  /// Removes what was written, unless it is finished.
  void abandon() const;

 private:
  Path path_;
  Descriptor lock_;
  pid_t process_ = ::getpid();
};

}  // namespace aliquot
