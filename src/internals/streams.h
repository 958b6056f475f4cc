// Ordering between the training thread's stream and the worker's. On a CPU it does nothing.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>

namespace aliquot {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

enum class Priority : uint8_t { kNormal, kHigh };

/// A stream from torch's pool, so it may be shared once there are many.
inline c10::Stream new_stream(c10::Device device, Priority priority) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, priority == Priority::kHigh);
}

inline void synchronize_all_streams(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

/// Sets the device of one of the engine's threads, for good. A new thread is on device 0, and a
/// library that goes back there after a call makes a context on it, of half a gigabyte a rank.
inline void make_current(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

/// An event recorded on the current stream. Any thread may use or destroy it: torch's events make a
/// context on the thread's device, so each call switches to the event's device first.
class StreamPoint {
 public:
  explicit StreamPoint(c10::Device device) : device_(device) {
    if (!device.is_cpu()) *this = StreamPoint(current_stream(device));
  }

  /// Records the event on `stream`.
  explicit StreamPoint(c10::Stream stream)
      : device_(stream.device()), event_(new c10::Event(stream.device_type()), Destroy{device_}) {
    const c10::DeviceGuard guard(device_);
    event_->record(stream);
  }

  /// Makes the current stream wait for the event, without blocking the thread.
  void order_before_current() const {
    if (event_) order_before(current_stream(device_));
  }
  /// Makes `stream` wait for the event, without blocking the thread.
  void order_before(c10::Stream stream) const {
    if (!event_) return;
    const c10::DeviceGuard guard(device_);
    event_->block(stream);
  }

  bool reached() const {
    if (!event_) return true;
    const c10::DeviceGuard guard(device_);
    return event_->query();
  }
  void wait() const {
    if (!event_) return;
    const c10::DeviceGuard guard(device_);
    event_->synchronize();
  }

 private:
  struct Destroy {
    c10::Device device;

    void operator()(c10::Event* event) const {
      c10::OptionalDeviceGuard guard;
      const std::unique_ptr<c10::Event> owned(event);
      try {
        guard.reset_device(device);
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says it
      }
    }
  };

  c10::Device device_;
  std::shared_ptr<c10::Event> event_;
};

/// Like `Tensor.record_stream`: keeps torch from reusing `memory` before `stream` is done with it.
inline void record_stream(c10::Stream stream, const c10::Storage& memory) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(memory.data_ptr(), stream);
}

inline void synchronize(c10::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

}  // namespace aliquot
