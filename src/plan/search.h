#pragma once

#include <set>

#include "plan/tiled_search.h"

namespace aliquot {

/// Throws OptionError unless `name` is a value of PlanOptions::offload.
void check_offload_name(const std::string& name);
/// The value of PlanOptions::offload that stands for the offloading in `options`.
std::string offload_name(const Options& options);
/// The bytes that a rank has for model state, wherever the options let it go.
double capacity_for_state(const Hardware& hardware, const PlanOptions& options);

/// Tries the layouts that the options leave open for one model.
class LayoutSearch {
 public:
  /// The arguments must outlive the search. The cluster's `ranks` may change between calls.
  LayoutSearch(const ModelTrace& model, const Hardware& hardware, const PlanOptions& options);

  /// In the order of Plan::layouts: the best of each parallelism and stage, and for the simplest
  /// also the one with no offloading or recomputing. Where a stage fits only with tiling, that
  /// too. Throws OptionError if the options leave none.
  std::vector<Forecast> layouts();
  bool any_fits();
  /// For Plan::model_state_bytes.
  std::array<int64_t, 4> state_bytes();
  /// The pictures of one of `layouts`.
  Timeline picture(const Forecast& layout);

  /// Why kinds of layout were left out.
  const std::set<std::string>& notes() const { return notes_; }

 private:
  /// How many ranks each axis has.
  struct Degrees {
    int pipeline = 1;
    int tensor = 1;
    int context = 1;
    int experts = 1;
  };
  /// The model under one pair of `context` and `experts`.
  struct Local {
    std::shared_ptr<const ModelTrace> model;
    /// In the formats that `classic` counts them in.
    std::vector<ParameterSpec> specs;
  };

  /// As the options have them, or else 1.
  Degrees given() const;
  /// One for each combination of degrees that the model and the batch allow: those with the given
  /// `context`, or those with a `further` one.
  std::vector<Config> parallelisms(bool further);
  /// Adds `degrees` as they are, and with as many `experts` as can be. Throws OptionError.
  void add_parallelisms(std::vector<Config>& found, Degrees degrees);
  /// Adds the layouts of one parallelism.
  void add_layouts(std::vector<Forecast>& found, const Config& parallelism);
  /// `parallelism` at that ZeRO stage, with each `offload` and `activations`; the quickest first.
  std::vector<Config> memory_options(const Config& parallelism, int stage) const;
  /// What tiling makes of that ZeRO stage; nothing where `prepare` would not tile.
  TiledLayout tiled(const Config& parallelism, int stage);
  /// The model on the axes of `config`, which must be possible.
  Parallelism divide(const Config& config);
  /// The ZeRO stages that are worth trying.
  std::vector<int> stages(const Config& parallelism) const;
  Config base(Degrees degrees) const;
  /// Cached; throws OptionError.
  const Local& local(const Config& config);
  /// Each parameter's tensor-parallel sharding. Cached; throws OptionError.
  const std::vector<Split>& splits(const Config& config);
  /// The pipeline's stages. Cached; throws OptionError.
  const StagePlan& cuts(const Config& config);

  const ModelTrace& model_;
  const Hardware& hardware_;
  const PlanOptions& options_;
  /// The fewest experts that a layer has, or 0.
  int expert_count_ = 0;
  std::map<std::pair<int, int>, Local> locals_;
  std::map<int, std::vector<Split>> splits_;
  /// By the ranks, and whether experts are divided.
  std::map<std::pair<int, bool>, StagePlan> cuts_;
  std::string why_not_tiled_;
  std::set<std::string> notes_;
};

}  // namespace aliquot
