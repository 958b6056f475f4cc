// Starts, finishes and removes checkpoints, so that a kill at any moment leaves each one either
// finished or marked as debris.
#pragma once

#include "base/home_process.h"
#include "checkpoint/folder.h"

namespace aliquot {

/// Removes a checkpoint's files, and its folder if that leaves it empty. Safe on several ranks.
void remove_checkpoint(const Path& checkpoint);

/// One rank's claim on an unfinished checkpoint. While any lasts, no save takes it for debris.
class Claim {
 public:
  /// Clears the debris of earlier saves in `folder`, and starts the next checkpoint.
  static Claim start(const Path& folder);
  /// Joins a checkpoint that another rank has started.
  explicit Claim(Path checkpoint);
  Claim(Claim&&) = default;
  ~Claim();

  const Path& path() const { return path_; }

  bool has_all_files(int ranks) const;
  /// Writes the manifest, or gives false if a rank has. Several ranks may do this at once.
  bool finish(Manifest manifest) const;
  /// Removes what was written, unless it is finished.
  void abandon() const;

 private:
  Path path_;
  Descriptor lock_;
  HomeProcess home_;
};

}  // namespace aliquot
