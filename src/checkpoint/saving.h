#pragma once

#include <future>

#include "checkpoint/claim.h"
#include "checkpoint/contents.h"
#include "checkpoint/prune.h"

namespace aliquot {

/// One rank's part in writing one checkpoint. It needs nothing from the other ranks but their
/// files, so it can go on while they train, and after they have gone.
///
/// A failure in the background stands against the process's exit status until it is excused.
class Saving {
 public:
  Saving(Claim claim, Manifest manifest, int rank, Retention retention)
      : claim_(std::move(claim)),
        manifest_(std::move(manifest)),
        rank_(rank),
        retention_(std::move(retention)) {}
  ~Saving();

  const Claim& claim() const { return claim_; }

  /// Writes this rank's file now, or else on a thread, which finishes the checkpoint if it is the
  /// last. `contents` must then have been copied aside.
  void write(Contents contents, bool background);
  /// Waits for `write`, and throws what it threw.
  void wait() { written_.get(); }
  /// Once all ranks have written: writes the manifest, unless a rank has, and prunes.
  void finish() const;

  /// For a process that is about to exit: waits for all its threads.
  static void wait_for_all();

  /// A save in `folder` has failed, and the program has not been told.
  static void record_failure(const Path& folder, const std::string& cause);
  /// The program is being told, or a later save in `folder` is on the disk.
  static void excuse_failure(const Path& folder);
  /// Ends the process with status 1 if a failure stands. `exit(0)` calls it.
  static void exit_if_failed();

 private:
  Claim claim_;
  Manifest manifest_;
  int rank_;
  Retention retention_;
  std::shared_future<void> written_;
  HomeProcess home_;
};

}  // namespace aliquot
