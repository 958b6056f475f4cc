#pragma once

#include <set>

#include "plan/step_forecast.h"

namespace aliquot {

/// The values of PlanOptions::offload, from near to far.
std::vector<std::string> offload_names();
std::string offload_name(const Options& options);

/// Tries the layouts that the options leave open for one model, on clusters of any size.
class LayoutSearch {
 public:
  /// Both must outlive it.
  LayoutSearch(const Sketch& sketch, const PlanOptions& options);

  /// In the order of Plan::layouts: for each division and stage its best, and for the simplest
  /// division also what takes no remedy. Throws OptionError if the options leave none.
  std::vector<Forecast> layouts(const Hardware& hardware);
  bool any_fits(const Hardware& hardware);
  std::array<int64_t, 4> state_bytes(const Hardware& hardware);
  Timeline picture(const Hardware& hardware, const Options& options);

  /// Why kinds of layout were left out.
  const std::set<std::string>& notes() const { return notes_; }

 private:
  /// With the options that all layouts share, and each pair of `pipeline` and `tensor`.
  std::vector<Options> divisions(const Hardware& hardware);
  /// `division` with each `offload` and `activations`.
  std::vector<Options> remedies(const Hardware& hardware, const Options& division) const;
  std::vector<int> stages(const Hardware& hardware, const Options& division) const;
  Options base(const Hardware& hardware, int pipeline, int tensor) const;
  /// These three throw OptionError.
  const std::vector<Split>& splits(const Options& options);
  const StagePlan& cuts(const Options& options);
  Division divide(const Hardware& hardware, const Options& options);

  const Sketch& sketch_;
  const PlanOptions& options_;
  std::vector<ParameterSpec> specs_;
  std::map<int, std::vector<Split>> splits_;
  std::map<int, StagePlan> cuts_;
  std::set<std::string> notes_;
};

}  // namespace aliquot
