#include "report/timeline.h"

#include <algorithm>

namespace aliquot {

double RankTimeline::end() const {
  double last = memory.empty() ? 0 : memory.back().time;
  for (const Interval& interval : intervals) last = std::max(last, interval.end);
  return last;
}

std::string layer_named(const std::vector<std::string>& names, bool looked_up) {
  const std::string& name = looked_up ? names.front() : names.back();
  return name.substr(0, name.rfind('.'));
}

std::string describe_moment(const std::string& layer, bool backward) {
  const std::string pass = backward ? "the backward pass" : "the forward pass";
  return layer.empty() ? pass : pass + " of " + layer;
}

std::vector<MemorySample> thinned(const std::vector<MemorySample>& samples, int most) {
  if (std::ssize(samples) <= most) return samples;
  const double step = samples.back().time / most;
  std::vector<MemorySample> kept;
  double opened = 0;
  for (const MemorySample& sample : samples) {
    if (kept.empty() || sample.time - opened > step) {
      kept.push_back(sample);
      opened = sample.time;
      continue;
    }
    if (sample.bytes.total() > kept.back().bytes.total()) kept.back().bytes = sample.bytes;
    kept.back().time = sample.time;
  }
  return kept;
}

}  // namespace aliquot
