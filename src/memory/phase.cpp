#include "memory/phase.h"

#include <ATen/record_function.h>

#include "report/recorder.h"

namespace aliquot {

Phase::Phase(Lane lane, Activity activity, const char* name, std::string detail)
    : recorder_(Recorder::current()) {
  if (recorder_) interval_ = {lane, activity, recorder_->now(), 0, name + std::move(detail)};
  if (!at::hasCallbacks()) return;
  auto record = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (record->isActive()) record->before(std::string("aliquot::") + name);
  profiled_ = std::move(record);
}

Phase::~Phase() {
  if (!recorder_) return;
  recorder_->add_phase(interval_.lane, interval_.activity, interval_.begin,
                       std::move(interval_.name));
}

}  // namespace aliquot
