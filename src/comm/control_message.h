#pragma once

#include "comm/coordinator.h"

namespace aliquot {

/// What the ranks' Sequencers send each other over a ControlChannel.
struct ControlMessage {
  enum class Type : uint8_t {
    // To rank 0.
    kEnqueue,
    kEnqueueUnordered,
    kRetire,
    kInquire,
    kPong,
    kIdle,
    kBusy,
    kLaunchSlot,
    kChildResponse,
    // From rank 0.
    kResponse,
    kPing,
    kSuspects,
    kStandstill,
    // Either way.
    kFailure,
  };

  Type type = Type::kEnqueue;
  Request request = {};
  Response response = {};
  /// For kLaunchSlot: how many ranks make the call.
  int count = 0;

  auto fields() { return std::tie(type, request, response, count); }
};

}  // namespace aliquot
