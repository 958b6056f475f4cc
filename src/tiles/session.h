#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>

#include "internals/keys.h"
#include "params/weight_locks.h"
#include "tiles/workspace.h"

namespace aliquot::tiles {

/// One piece of work on tiled tensors, such as an operator. While it lives, no other thread touches
/// any node, and this thread's operators run on ordinary tensors, unseen by autograd and the
/// layers. Sessions nest.
class Session {
 public:
  /// `what` names the work in messages. `largest_whole` is a tile unless it is given.
  Session(std::shared_ptr<Workspace> workspace, const std::string& what,
          std::optional<int64_t> largest_whole = std::nullopt);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// These are of the innermost session, of which there must be one.
  static Workspace& workspace() { return *current().workspace_; }
  static const std::string& what() { return current().what_; }
  static std::shared_ptr<const std::string> origin() { return current().origin_; }
  /// Larger results are tiled.
  static int64_t largest_whole() { return current().largest_whole_; }
  /// Differs between the outermost sessions.
  static int64_t number() { return current().number_; }
  /// Keeps `held` until the session ends.
  static void hold(std::shared_ptr<void> held) { current().held_.push_back(std::move(held)); }

  /// What all sessions lock.
  static std::recursive_mutex& mutex();

 private:
  static Session& current();

  // Before the mutex, which a thread that has a weight in use may be waiting for.
  WeightReadLock weights_;
  std::lock_guard<std::recursive_mutex> lock_{mutex()};
  Unintercepted plain_;
  NoAutocast no_autocast_;
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
  Session* outer_;
  std::shared_ptr<Workspace> workspace_;
  std::string what_;
  std::shared_ptr<const std::string> origin_;
  int64_t number_;
  int64_t largest_whole_;
  std::vector<std::shared_ptr<void>> held_;
};

}  // namespace aliquot::tiles
