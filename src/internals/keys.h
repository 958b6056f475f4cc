// This thread's dispatch keys, which decide who sees its operators.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace aliquot {

/// The key of our dispatcher fallback, above autocast and autograd. It is reserved for torchdistx's
/// deferred initialisation, which therefore cannot share the process.
inline constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;
inline constexpr c10::DispatchKeySet kBelowInterceptKey(c10::DispatchKeySet::FULL_AFTER,
                                                        kInterceptKey);

/// The key of the kernels that divide operators: just above the back ends, and unused by torch. No
/// tensor has it, only the calls that are sent there.
inline constexpr c10::DispatchKey kTilingKey = c10::DispatchKey::CustomRNGKeyId;

/// Our key, and those by which Python's dispatch modes and torch.func see and wrap operators.
inline constexpr c10::DispatchKeySet kObserverKeys{kInterceptKey, c10::DispatchKey::Python,
                                                   c10::DispatchKey::PythonTLSSnapshot,
                                                   c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                                   c10::DispatchKey::FuncTorchDynamicLayerBackMode};

/// The keys of tensor subclasses, dispatch modes and transforms, which wrap or replace kernels.
inline constexpr c10::DispatchKeySet kWrapperKeys{c10::DispatchKey::Python,
                                                  c10::DispatchKey::Functionalize,
                                                  c10::DispatchKey::ZeroTensor,
                                                  c10::DispatchKey::Batched,
                                                  c10::DispatchKey::FuncTorchBatched,
                                                  c10::DispatchKey::FuncTorchGradWrapper,
                                                  c10::DispatchKey::FuncTorchVmapMode,
                                                  c10::DispatchKey::FuncTorchDynamicLayerFrontMode};

using LocalKeys = c10::impl::LocalDispatchKeySet;
/// While it lives, this thread has the included and excluded keys that it is given.
using ForcedKeys = c10::impl::ForceDispatchKeyGuard;

inline LocalKeys local_keys() {
  return c10::impl::tls_local_dispatch_key_set();
}
inline void set_local_keys(LocalKeys keys) {
  c10::impl::_force_tls_local_dispatch_key_set(keys);
}

inline void include_intercept_key() {
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
}

/// While it lives, this thread's operators skip our fallback, and nothing else changes.
class WithoutInterceptKey {
  c10::impl::ExcludeDispatchKeyGuard guard_{kInterceptKey};
};

/// While it lives, this thread's operators bypass the layers, as the engine's own must.
class Unintercepted {
  c10::impl::ExcludeDispatchKeyGuard guard_{kObserverKeys};
};

/// Undoes `Unintercepted` while it lives, for calling the user's code back.
class Intercepted {
  ForcedKeys guard_{local_keys().included_, local_keys().excluded_ - kObserverKeys};
};

/// Switches autocast off on all devices while it lives.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

}  // namespace aliquot
