// What each rank did and held, and when: the common ground of a recorded run and a planned one.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "base/kinds.h"

namespace aliquot {

enum class Activity : uint8_t { kForward, kBackward, kRecompute, kUpdate, kWait, kTransfer };

enum class Lane : uint8_t {
  /// A schedule's passes.
  kPasses,
  /// The model's operators, by layer.
  kLayers,
  /// The training thread's time in the engine, which may lie within a pass or a layer.
  kEngine,
  /// What goes on beside the training thread.
  kTransfers,
};

/// Times are in seconds from the start.
struct Interval {
  Lane lane = Lane::kLayers;
  Activity activity = Activity::kForward;
  double begin = 0;
  double end = 0;
  std::string name = {};
  /// Intervals of one lane and thread nest.
  int thread = 0;

  auto fields() { return std::tie(lane, activity, begin, end, name, thread); }
};

/// The most that was held since the sample before.
struct MemorySample {
  double time = 0;
  Footprint bytes = {};
};

/// A buffer holds a layer's elements from `from` to `to`, as parts of the whole.
struct Residence {
  std::string buffer;
  std::string layer;
  double begin = 0;
  double end = 0;
  double from = 0;
  double to = 1;

  auto fields() { return std::tie(buffer, layer, begin, end, from, to); }
};

struct RankTimeline {
  int rank = 0;
  std::vector<Interval> intervals = {};
  /// In order.
  std::vector<MemorySample> memory = {};
  MemorySample peak = {};
  /// As `describe_moment` gives it.
  std::string peak_cause = {};
  std::vector<Residence> residences = {};

  auto fields() { return std::tie(rank, intervals, memory, peak, peak_cause, residences); }
  double end() const;
};

struct Timeline {
  std::string title;
  /// Shown as it is, above the pictures.
  std::string text = {};
  std::vector<RankTimeline> ranks = {};
};

/// The module that has the parameter of these names. A tied one goes by its first name where rows
/// are looked up in it, and elsewhere by its last, as an embedding and a head do.
std::string layer_named(const std::vector<std::string>& names, bool looked_up);

/// "the backward pass of blocks.3".
std::string describe_moment(const std::string& layer, bool backward);

/// At most about `most` samples, evenly spread in time, each the highest of those it replaces.
std::vector<MemorySample> thinned(const std::vector<MemorySample>& samples, int most);

}  // namespace aliquot
