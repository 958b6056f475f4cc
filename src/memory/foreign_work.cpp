#include "memory/foreign_work.h"

#include <atomic>

namespace aliquot {
namespace {

std::atomic<bool> user_p2p_pending = false;

}  // namespace

void expect_foreign_work() {
  user_p2p_pending = true;
}

void forget_foreign_work() {
  user_p2p_pending = false;
}

StreamPoint point_past_foreign_work(c10::Device device) {
  if (user_p2p_pending) synchronize(device);
  return StreamPoint(device);
}

}  // namespace aliquot
