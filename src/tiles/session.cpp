#include "tiles/session.h"

#include "base/process_wide.h"

namespace aliquot::tiles {
namespace {

/// Guarded by the sessions' mutex.
Session* innermost_session = nullptr;
int64_t sessions_begun = 0;

struct SessionLock final : ProcessState {
  /// The thread that held it does not exist in a child.
  void in_forked_child() override {
    std::construct_at(&sessions);
    innermost_session = nullptr;
  }

  std::recursive_mutex sessions;
};

}  // namespace

std::recursive_mutex& Session::mutex() {
  return process_wide<SessionLock>().sessions;
}

Session& Session::current() {
  TORCH_INTERNAL_ASSERT(innermost_session != nullptr);
  return *innermost_session;
}

Session::Session(std::shared_ptr<Workspace> workspace, const std::string& what,
                 std::optional<int64_t> largest_whole)
    : outer_(innermost_session),
      workspace_(std::move(workspace)),
      what_(what),
      origin_(std::make_shared<const std::string>(what + workspace_->progress.place())),
      number_(outer_ != nullptr ? outer_->number_ : ++sessions_begun),
      largest_whole_(largest_whole.value_or(workspace_->tile_bytes)) {
  innermost_session = this;
}

Session::~Session() {
  held_.clear();
  innermost_session = outer_;
}

}  // namespace aliquot::tiles
