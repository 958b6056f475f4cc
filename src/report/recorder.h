#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/clock.h"
#include "report/timeline.h"

namespace aliquot {

/// Records one rank's timeline. A process has one at a time. Thread-safe.
class Recorder {
 public:
  static constexpr size_t kMostEvents = 200'000;

  /// What is recorded: an id of the model, as `hold` is given it, and the layer of each parameter.
  struct Subject {
    const void* model = nullptr;
    std::vector<std::string> layers;
    /// The most that was held since it was last called.
    std::function<Footprint()> take_peak;
    /// Past this many intervals or residences it keeps no more, but follows the peak.
    size_t most_events = kMostEvents;
  };

  /// Makes a recorder that is current until its `finish`. Throws if another is.
  static std::shared_ptr<Recorder> start(Subject subject);
  /// Null if there is none, which takes no lock to find out.
  static std::shared_ptr<Recorder> current();
  /// Notes that `buffer` has a parameter, for as long as the result lasts.
  static std::shared_ptr<void> hold(const void* model, const char* buffer, int parameter);

  explicit Recorder(Subject subject) : subject_(std::move(subject)) {}

  double now() const { return seconds_since(start_); }
  /// `add_phase` and `add_operator` record an interval that ends now, and sample the memory.
  void add_phase(Lane lane, Activity activity, double begin, std::string name);
  void add_operator(double begin, const std::string& layer, bool backward);

  bool is_full() const;
  RankTimeline finish();

 private:
  void sample(double time, std::string_view cause);

  Subject subject_;
  const Clock::time_point start_ = Clock::now();
  mutable std::mutex mutex_;
  RankTimeline timeline_;
  bool finished_ = false;
  /// The index of the last layer's interval.
  std::optional<size_t> last_layer_;
  std::string last_cause_;
  std::map<std::thread::id, int> threads_;
};

}  // namespace aliquot
