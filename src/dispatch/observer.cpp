#include "dispatch/observer.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace aliquot {
namespace {

std::atomic<bool> any_observer = false;
thread_local bool in_observed_call = false;

struct ObserverSlot {
  std::mutex mutex;
  std::shared_ptr<Observer> observer;
};

ObserverSlot& observer_slot() {
  static auto* const kSlot = [] {
    // A DataLoader's worker may find the observer's locks held for good.
    ::pthread_atfork(nullptr, nullptr, [] { any_observer = false; });
    return new ObserverSlot();
  }();
  return *kSlot;
}

}  // namespace

void set_observer(std::shared_ptr<Observer> observer) {
  const std::lock_guard lock(observer_slot().mutex);
  any_observer = observer != nullptr;
  observer_slot().observer = std::move(observer);
}

Observed::Observed(const std::string& name, const Binding* binding, int parameter) {
  if (!any_observer || in_observed_call) return;
  {
    const std::lock_guard lock(observer_slot().mutex);
    observer_ = observer_slot().observer;
  }
  if (!observer_) return;
  observer_->before(name, binding, parameter);
  in_observed_call = true;
}

Observed::~Observed() {
  if (!observer_) return;
  in_observed_call = false;
  observer_->after();
}

}  // namespace aliquot
