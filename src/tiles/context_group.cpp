#include "tiles/context_group.h"

#include "tiles/session.h"

namespace aliquot::tiles {

void ContextGroup::note_gather() {
  gathering_.insert(Session::what());
}

std::vector<std::string> ContextGroup::gathering_operators() const {
  const std::lock_guard lock(Session::mutex());
  return {gathering_.begin(), gathering_.end()};
}

}  // namespace aliquot::tiles
