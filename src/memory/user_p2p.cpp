#include "memory/user_p2p.h"

#include <atomic>

namespace aliquot {
namespace {

std::atomic<bool> user_p2p_pending = false;

}  // namespace

void expect_user_p2p() {
  user_p2p_pending = true;
}

void forget_user_p2p() {
  user_p2p_pending = false;
}

StreamPoint point_past_user_p2p(c10::Device device) {
  if (user_p2p_pending) synchronize(device);
  return StreamPoint(device);
}

}  // namespace aliquot
