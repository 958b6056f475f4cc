// Ordering between the training thread's stream and the worker's. On a CPU it does nothing.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>

namespace aliquot {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// All that the current stream had been given when this was made.
class StreamPoint {
 public:
  explicit StreamPoint(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    event_ = std::make_shared<c10::Event>(device.type());
    event_->record(current_stream(device));
  }

  /// The same of another stream.
  explicit StreamPoint(c10::Stream stream)
      : device_(stream.device()), event_(std::make_shared<c10::Event>(stream.device_type())) {
    event_->record(stream);
  }

  /// These two make a stream wait for it, and the thread goes on.
  void order_before_current() const {
    if (event_) event_->block(current_stream(device_));
  }
  void order_before(c10::Stream stream) const {
    if (event_) event_->block(stream);
  }

  bool reached() const { return !event_ || event_->query(); }
  void wait() const {
    if (event_) event_->synchronize();
  }

 private:
  c10::Device device_;
  std::shared_ptr<c10::Event> event_;
};

/// Keeps torch from handing out `memory` again before `stream` is done with it.
inline void lend_to(c10::Stream stream, const c10::Storage& memory) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(memory.data_ptr(), stream);
}

inline void synchronize(c10::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

}  // namespace aliquot
