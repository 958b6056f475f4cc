#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "dispatch/layer.h"
#include "internals/keys.h"
#include "params/collectives.h"

namespace aliquot {

/// Opens every call into the engine: whatever modes the caller has set, the engine's own operators
/// are plain ones. The calling thread is intercepted from then on.
class EngineScope {
 public:
  EngineScope() { ++depth(); }
  ~EngineScope() { --depth(); }

  /// How many the calling thread is inside. Not inline, or the Python binding would count apart.
  static int& depth();

 private:
  struct Interception {
    Interception() {
      intercept_user_collectives();
      intercept_this_thread();
    }
  } interception_;
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  Unintercepted plain_;
};

}  // namespace aliquot
