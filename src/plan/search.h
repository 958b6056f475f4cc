#pragma once

#include <set>

#include "plan/step_forecast.h"

namespace aliquot {

/// Throws OptionError unless `name` is a value of PlanOptions::offload.
void check_offload_name(const std::string& name);
/// The value of PlanOptions::offload that stands for the offloading in `options`.
std::string offload_name(const Options& options);
/// Whether the cluster has that tier, and the options let model state go there.
bool may_offload_to(Location tier, const Hardware& hardware, const PlanOptions& options);

/// Tries the layouts that the options leave open for one model, on clusters of any size.
class LayoutSearch {
 public:
  /// Both arguments must outlive the search.
  LayoutSearch(const ModelTrace& model, const PlanOptions& options);

  /// In the order of Plan::layouts: for each parallelism and stage its best, and for the simplest
  /// parallelism also the one with no offloading or recomputing. Throws OptionError if the options
  /// leave none.
  std::vector<Forecast> layouts(const Hardware& hardware);
  bool any_fits(const Hardware& hardware);
  std::array<int64_t, 4> state_bytes(const Hardware& hardware);
  Timeline picture(const Hardware& hardware, const Config& config);

  /// Why kinds of layout were left out.
  const std::set<std::string>& notes() const { return notes_; }

 private:
  /// One for each pair of `pipeline` and `tensor` that the model and the batch allow.
  std::vector<Config> parallelisms(const Hardware& hardware);
  /// `parallelism` at that ZeRO stage, with each `offload` and `activations`. The quickest is
  /// first.
  std::vector<Config> memory_options(const Hardware& hardware, const Config& parallelism,
                                     int stage) const;
  /// The ZeRO stages that are worth trying.
  std::vector<int> stages(const Hardware& hardware, const Config& parallelism) const;
  Config base(const Hardware& hardware, int pipeline, int tensor) const;
  /// Each parameter's tensor-parallel sharding. Cached; throws OptionError.
  const std::vector<Split>& splits(const Config& config);
  /// The pipeline's stages. Cached; throws OptionError.
  const StagePlan& cuts(const Config& config);
  Parallelism divide(const Hardware& hardware, const Config& config);

  const ModelTrace& model_;
  const PlanOptions& options_;
  std::vector<ParameterSpec> specs_;
  std::map<int, std::vector<Split>> splits_;
  std::map<int, StagePlan> cuts_;
  std::set<std::string> notes_;
};

}  // namespace aliquot
