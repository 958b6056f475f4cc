#pragma once

#include <future>

#include "checkpoint/contents.h"
#include "checkpoint/folder.h"

namespace aliquot {

/// One rank's part in writing one checkpoint. It needs nothing from the other ranks but their
/// files, so it can go on while they train, and after they have gone.
class Saving {
 public:
  Saving(Claim claim, Manifest manifest, int rank, std::optional<int64_t> keep);
  Saving(const Saving&) = delete;
  Saving& operator=(const Saving&) = delete;
  ~Saving();

  const Claim& claim() const { return claim_; }

  /// Writes this rank's file now, or else on a thread, which finishes the checkpoint if it is the
  /// last. `contents` must then have been copied aside.
  void write(Contents contents, bool background);
  /// Waits for that, and throws what it threw.
  void wait();
  /// Once all ranks have written.
  void finish() const { claim_.finish(manifest_, keep_); }

  /// For a process that is about to exit: waits for all its threads.
  static void wait_for_all();

 private:
  Claim claim_;
  Manifest manifest_;
  int rank_;
  std::optional<int64_t> keep_;
  std::shared_future<void> written_;
  pid_t process_ = ::getpid();
};

}  // namespace aliquot
