#include "tiles/progress.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "internals/backward.h"

namespace aliquot::tiles {
namespace {

constexpr double kSecondsBetweenLines = 30;

}  // namespace

void Progress::begin(std::string pass) {
  const std::lock_guard lock(mutex_);
  expected_ticks_ = pass == pass_ ? ticks_ : 0;
  pass_ = std::move(pass);
  ticks_ = 0;
  spoke_ = begun_ = Clock::now();
}

void Progress::note_weight(const std::string& parameter) {
  const std::lock_guard lock(mutex_);
  parameter_ = parameter;
}

std::string Progress::place() const {
  const std::lock_guard lock(mutex_);
  return module_of(parameter_);
}

std::string module_of(const std::string& parameter) {
  const size_t dot = parameter.rfind('.');
  return dot == std::string::npos ? "" : concat(" at module '", parameter.substr(0, dot), "'");
}

void Progress::tick() {
  const std::string where = place();
  const std::lock_guard lock(mutex_);
  ++ticks_;
  if (!speaks_ || seconds_since(spoke_) < kSecondsBetweenLines) return;
  spoke_ = Clock::now();
  notice(concat(pass_, " has run for ", std::lround(seconds_since(begun_)), " s, and is in ",
                in_backward() ? "backward" : "forward", where,
                ticks_ < expected_ticks_
                    ? concat("; about ", 100 * ticks_ / expected_ticks_, "% is done")
                    : ""));
}

}  // namespace aliquot::tiles
