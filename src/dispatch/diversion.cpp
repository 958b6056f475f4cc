#include "dispatch/diversion.h"

namespace aliquot {
namespace {

thread_local Diversion* this_threads_diversion = nullptr;
thread_local Diversion* this_threads_last_diversion = nullptr;
std::atomic<Diversion*> common_diversion = nullptr;

}  // namespace

Diverted::Diverted(Diversion* diversion)
    : outer_(std::exchange(this_threads_diversion, diversion)) {}

Diverted::~Diverted() {
  this_threads_diversion = outer_;
}

Diversion* Diverted::current() {
  return this_threads_diversion;
}

Diversion* divert_the_rest(Diversion* diversion) {
  return std::exchange(this_threads_last_diversion, diversion);
}

void divert_all(Diversion& diversion) {
  common_diversion = &diversion;
}

bool is_diverted(const OperatorCall& call) {
  if (this_threads_diversion != nullptr && this_threads_diversion->take(call)) return true;
  if (this_threads_last_diversion != nullptr) return this_threads_last_diversion->take(call);
  Diversion* common = common_diversion;
  return common != nullptr && common->take(call);
}

}  // namespace aliquot
