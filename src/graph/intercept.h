// Gather on use. A dispatcher fallback, above autograd and autocast, sees every operator that a
// thread calls, and so every use of a weight: inside forward or not, through any view, from Python
// or C++. It is switched on per thread, and autograd's threads inherit that.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace aliquot {

/// Reserved for torchdistx's deferred initialisation, which therefore cannot share the process.
inline constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;

/// From now on.
void intercept_this_thread();

/// Ours, and those by which Python's dispatch modes and torch.func see and wrap what operators do.
inline constexpr c10::DispatchKeySet kObserverKeys{kInterceptKey, c10::DispatchKey::Python,
                                                   c10::DispatchKey::PythonTLSSnapshot,
                                                   c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                                   c10::DispatchKey::FuncTorchDynamicLayerBackMode};

/// The engine's own operators pass unseen while this lives.
class Unintercepted {
  c10::impl::ExcludeDispatchKeyGuard guard_{kObserverKeys};
};

/// Undoes `Unintercepted` while it lives, for calling the user's code back.
class Intercepted {
  static c10::impl::LocalDispatchKeySet current() {
    return c10::impl::tls_local_dispatch_key_set();
  }

  c10::impl::ForceDispatchKeyGuard guard_{current().included_, current().excluded_ - kObserverKeys};
};

}  // namespace aliquot
