#pragma once

#include <deque>

#include "checkpoint/claim.h"
#include "checkpoint/prune.h"

namespace aliquot {

/// What one model has saved and loaded in this process, from which it tells its own checkpoints
/// from those of other jobs and models.
class SaveHistory {
 public:
  /// For all ranks. The model now has the state of this checkpoint, and its next save starts a run.
  void resume(const Manifest& manifest);
  /// For all ranks. Counts the save with this id, and gives its lineage.
  Lineage extend(const std::string& id);
  const std::set<std::string>& own_runs() const { return own_runs_; }

  /// For rank 0. Starts the next checkpoint in `folder`, which is this job's from then on. Throws
  /// if another job holds the folder, or if another job or model with the shapes of `model` has
  /// saved there since this model last used it.
  Claim claim(const Path& folder, const std::map<std::string, Shape>& model, bool pruning);
  /// For rank 0. The checkpoint to resume from: the newest, unless this model has saved in `folder`
  /// and an unrelated one has since.
  Path choose(const Path& folder) const;
  /// For rank 0. What `folder` holds now is no sign of another live job.
  void acknowledge(const Path& folder);

 private:
  struct Visit {
    /// The number of the newest finished checkpoint at the time.
    int64_t number = 0;
    bool saved = false;
  };

  bool is_own(const Manifest& manifest) const;
  void name_what_is_left(const Path& folder, bool pruning) const;

  Lineage lineage_;
  std::set<std::string> own_runs_;
  /// Whether the last run of the lineage is this model's, and may go on.
  bool running_ = false;
  /// By canonical path.
  std::map<Path, Visit> visits_;
  /// The locks of the folders last saved in, the latest first.
  std::deque<std::shared_ptr<const Descriptor>> locks_;
};

}  // namespace aliquot
