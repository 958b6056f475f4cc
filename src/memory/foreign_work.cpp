#include "memory/foreign_work.h"

#include <mutex>
#include <vector>

namespace aliquot {
namespace {

struct ForeignWork {
  std::mutex mutex;
  std::vector<c10::Stream> streams;
  /// The program may make any stream wait for one, at any time.
  bool anywhere = false;
};

ForeignWork& foreign_work() {
  static auto* const kWork = new ForeignWork();
  return *kWork;
}

}  // namespace

void expect_foreign_work(c10::Device device, bool asynchronous) {
  ForeignWork& work = foreign_work();
  const c10::Stream stream = current_stream(device);
  const std::lock_guard lock(work.mutex);
  work.anywhere = work.anywhere || asynchronous;
  if (std::ranges::count(work.streams, stream) == 0) work.streams.push_back(stream);
}

void forget_foreign_work() {
  const std::lock_guard lock(foreign_work().mutex);
  foreign_work().streams.clear();
  foreign_work().anywhere = false;
}

StreamPoint point_past_foreign_work(c10::Device device) {
  if (device.is_cpu()) return StreamPoint(device);
  ForeignWork& work = foreign_work();
  const c10::Stream stream = current_stream(device);
  std::unique_lock lock(work.mutex);
  const bool in_the_way = work.anywhere || !work.streams.empty();
  std::erase(work.streams, stream);
  lock.unlock();
  if (in_the_way) stream.synchronize();
  return StreamPoint(stream);
}

}  // namespace aliquot
