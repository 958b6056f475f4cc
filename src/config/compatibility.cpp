#include "config/compatibility.h"

#include <algorithm>

#include "base/error.h"
#include "config/declaration.h"

namespace aliquot {
namespace {

// A feature's test, as an expression of `options` and `model`.
#define ALIQUOT_WHEN(...)                                                                  \
  []([[maybe_unused]] const Options& options, [[maybe_unused]] const ModelTraits& model) { \
    return static_cast<bool>(__VA_ARGS__);                                                 \
  }
// The feature of setting an option that is unset or false by default.
#define ALIQUOT_SET(name)                            \
  Feature {                                          \
    "`" #name "`", #name, ALIQUOT_WHEN(options.name) \
  }

/// On a CPU, "host" is where the state is anyway.
bool leaves_device(const std::optional<std::string>& tier, const ModelTraits& model) {
  return tier == "disk" || (tier && model.has_host_tier.value_or(false));
}

bool is_uneven(const std::optional<std::vector<int>>& replicas) {
  return replicas && std::ranges::adjacent_find(*replicas, std::not_equal_to()) != replicas->end();
}

std::vector<CompatibilityRule> declare_rules() {
  const Feature stage_below_3{"`stage` 0, 1 or 2", "stage", ALIQUOT_WHEN(options.stage < 3)};
  const Feature stage_0{"`stage` 0", "stage", ALIQUOT_WHEN(options.stage == 0)};
  const Feature fp16{"fp16", "precision", ALIQUOT_WHEN(options.precision == "fp16")};
  const Feature max_grad_norm = ALIQUOT_SET(max_grad_norm);
  const Feature weights = ALIQUOT_SET(weights);
  const Feature weights_ignore{"`weights_ignore`", "weights_ignore",
                               ALIQUOT_WHEN(!options.weights_ignore.empty())};

  const Feature offload_dir = ALIQUOT_SET(offload_dir);
  const Feature offloading{"`offload`", "offload",
                           ALIQUOT_WHEN(leaves_device(options.offload, model))};
  const Feature offloading_optimizer{"`offload_optimizer`", "offload_optimizer",
                                     ALIQUOT_WHEN(leaves_device(options.offload_optimizer, model))};
  const Feature on_disk{R"(`offload="disk"`)", "offload", ALIQUOT_WHEN(options.offload == "disk")};
  const Feature optimizer_on_disk{R"(`offload_optimizer="disk"`)", "offload_optimizer",
                                  ALIQUOT_WHEN(options.offload_optimizer == "disk")};
  const Feature swap_on_cpu{
      R"(`activations="swap"` on a CPU)", "activations",
      ALIQUOT_WHEN(options.activations == "swap" && !model.has_host_tier.value_or(true))};
  const Feature byte_moments{R"(`moments="8bit"`)", "moments",
                             ALIQUOT_WHEN(options.moments == "8bit")};

  const Feature pipeline{"`pipeline`", "pipeline", ALIQUOT_WHEN(options.pipeline > 1)};
  const Feature chosen_cuts{"`pipeline` without `cuts`", "pipeline",
                            ALIQUOT_WHEN(options.pipeline > 1 && options.cuts.empty())};
  const Feature replicas = ALIQUOT_SET(replicas);
  const Feature chosen_replicas{R"(`replicas="auto"`)", "replicas",
                                ALIQUOT_WHEN(options.replicas && options.replicas->empty())};
  const Feature uneven_replicas{"unequal `replicas`", "replicas",
                                ALIQUOT_WHEN(is_uneven(options.replicas))};
  const Feature interleaving{"interleaved stages", "schedule",
                             ALIQUOT_WHEN(options.schedule == "interleaved" &&
                                          std::ssize(options.cuts) + 1 != options.pipeline)};
  const Feature pipedream{R"(`schedule="pipedream"`)", "schedule",
                          ALIQUOT_WHEN(options.schedule == "pipedream")};
  const Feature pipedream_2bw{R"(`schedule="pipedream-2bw"`)", "schedule",
                              ALIQUOT_WHEN(options.schedule == "pipedream-2bw")};
  const Feature vertical_sync = ALIQUOT_SET(vertical_sync);
  const Feature tensor{"`tensor`", "tensor", ALIQUOT_WHEN(options.tensor > 1)};
  const Feature tensor_plan{"`tensor_plan`", "tensor_plan",
                            ALIQUOT_WHEN(!options.tensor_plan.empty())};

  const Feature shard_within = ALIQUOT_SET(shard_within);
  const Feature hybrid_tensor{
      "`shard_within` with `tensor`, without `average_every`", "shard_within",
      ALIQUOT_WHEN(options.shard_within && options.tensor > 1 && !options.average_every)};
  const Feature host_copy = ALIQUOT_SET(host_copy);
  const Feature compressed_weights{
      "`compress` of weights", "compress",
      ALIQUOT_WHEN(options.compress && options.compress != "gradients")};

  const Feature context{"`context`", "context", ALIQUOT_WHEN(options.context > 1)};
  const Feature experts = ALIQUOT_SET(experts);
  const Feature expert_modules{"`expert_modules`", "expert_modules",
                               ALIQUOT_WHEN(!options.expert_modules.empty())};
  const Feature tile_bytes{"`tile_bytes` without `context`", "tile_bytes",
                           ALIQUOT_WHEN(options.tile_bytes > 0 && options.context == 1)};
  const Feature no_tiles{"`tile_bytes=0`", "tile_bytes", ALIQUOT_WHEN(options.tile_bytes == 0)};
  const Feature staged_memory{"`memory` with `pipeline`", "memory",
                              ALIQUOT_WHEN(options.memory && options.pipeline > 1)};
  const Feature in_backward = ALIQUOT_SET(update_in_backward);
  const Feature overlapping = ALIQUOT_SET(overlap_param_gather);
  const Feature stage_1_or_2{"`stage` 1 or 2", "stage",
                             ALIQUOT_WHEN(options.stage == 1 || options.stage == 2)};
  const Feature local_sgd = ALIQUOT_SET(average_every);
  const Feature served = ALIQUOT_SET(staleness);
  const Feature delayed{"PipeDream's schedules", "schedule",
                        ALIQUOT_WHEN(options.schedule.starts_with("pipedream"))};
  const Feature delayed_stages{
      delayed.label, "schedule",
      ALIQUOT_WHEN(options.schedule.starts_with("pipedream") && options.pipeline > 1)};

  const Feature example{"`example`", "", ALIQUOT_WHEN(model.has_example)};
  const Feature one_optimizer{"one optimizer", "", ALIQUOT_WHEN(model.optimizers == 1)};
  const Feature unfused{"an unfused optimizer", "", ALIQUOT_WHEN(model.optimizer.unfused)};
  const Feature coupling{"an unfused optimizer that is not torch's", "",
                         ALIQUOT_WHEN(model.optimizer.couples_parameters)};
  const Feature unfused_in_cpp{"an unfused optimizer of the C++ interface", "",
                               ALIQUOT_WHEN(!model.optimizer.can_offload)};
  const Feature lamb{"LAMB", "", ALIQUOT_WHEN(model.optimizer.is_lamb)};
  const Feature not_adam{"an optimizer other than plain Adam or AdamW", "",
                         ALIQUOT_WHEN(!model.optimizer.is_plain_adam)};

  constexpr auto kNeeds = CompatibilityRule::Relation::kNeeds;
  constexpr auto kExcludes = CompatibilityRule::Relation::kExcludes;
  const std::string name_a_folder = "name a folder on a fast local disk";
  const std::string pass_example = "pass example=(loss_fn, micro_batch)";
  const std::string use_fused = "use torch's SGD, Adam or AdamW, or aliquot.Lamb";
  const std::string set_that = "set that, or leave it out";
  const std::string own_state = "it runs its own step, and keeps its own state in memory";
  const std::string merge_groups = "put all parameters in the groups of one";
  // clang-format off
  return {
      {weights_ignore, kNeeds, {weights}, "it names what not to read from that file", set_that},
      {on_disk, kNeeds, {offload_dir}, "the state goes to files there", name_a_folder},
      {optimizer_on_disk, kNeeds, {offload_dir}, "the state goes to files there", name_a_folder},
      {swap_on_cpu, kNeeds, {offload_dir}, "a CPU can swap only to a disk", name_a_folder},
      {staged_memory, kNeeds, {example}, "each stage is measured by running it",
       pass_example + ", with the largest micro-batch"},
      {replicas, kNeeds, {pipeline}, "it counts the ranks of each stage", set_that},
      {chosen_cuts, kNeeds, {example}, "the cuts are chosen by running it",
       pass_example + ", or cuts="},
      {chosen_replicas, kNeeds, {example}, "the replicas are chosen by running it",
       pass_example + ", or a number for each stage"},
      {vertical_sync, kNeeds, {pipedream}, R"(only "pipedream" has versions to choose among)",
       "use that, or leave it out"},
      {tensor_plan, kNeeds, {tensor}, "it says how those ranks divide each layer", set_that},

      {host_copy, kExcludes, {stage_below_3}, "every rank has all the weights already",
       "use stage=3"},
      {overlapping, kNeeds, {stage_1_or_2}, "only those all-gather the weights after a step",
       set_that},
      {overlapping, kExcludes, {offloading, in_backward},
       "the weights are not all-gathered into the device's memory after a step"},
      {compressed_weights, kExcludes, {stage_below_3},
       "only stage 3 gathers the weights that a pass uses", R"(use compress="gradients")"},
      {uneven_replicas, kExcludes, {interleaving, pipedream_2bw},
       "that schedule is written for stages that all take the same micro-batches",
       R"(make them equal, or use schedule="1f1b" or "pipedream")"},
      {tile_bytes, kExcludes, {pipeline, tensor},
       "a tensor is either cut into tiles on one rank or passed between ranks, but not both"},
      {context, kExcludes, {no_tiles}, "a rank's part of a tensor is made of tiles", "leave tile_bytes unset"},
      {context, kExcludes, {local_sgd, served},
       "the ranks that share a sample must have the same weights at every step"},
      {context, kExcludes, {chosen_replicas}, "the replicas would take all the ranks that are left",
       "give a number for each stage"},
      {expert_modules, kNeeds, {experts}, "it names what those ranks divide", set_that},
      {experts, kExcludes, {local_sgd, served, delayed},
       "a token must meet the version of an expert that its own rank would use"},
      {experts, kExcludes, {stage_0}, "that keeps every expert and its state on every rank", "use stage=1, 2 or 3"},
      {experts, kExcludes, {replicas},
       "a stage's replicas are at different micro-batches, so their tokens cannot meet"},
      {experts, kExcludes, {in_backward},
       "an expert's gradient comes from one rank, and is not applied until all have brought one"},
      {offloading, kExcludes, {unfused_in_cpp}, own_state, use_fused},
      {offloading_optimizer, kExcludes, {unfused_in_cpp}, own_state, use_fused},
      {byte_moments, kExcludes, {not_adam},
       "the 8-bit kernel takes torch's Adam or AdamW, without amsgrad or fp64",
       "use one of those, or fp32 moments"},

      {in_backward, kExcludes, {max_grad_norm, fp16},
       "each gradient is applied as it is made, and to clip or skip a step needs all of them first"},
      {in_backward, kExcludes, {pipeline},
       "each gradient is applied as it is made, and a pipeline adds up several micro-batches"},
      {in_backward, kExcludes, {hybrid_tensor},
       "with tensor= as well, the groups would all-reduce in backward while tensor-parallel ranks "
       "wait for each other",
       "leave out tensor=, or in place of shard_within use host_copy=True or stage=2"},
      {in_backward, kExcludes, {served, pipedream_2bw}, "each takes the step in its own way"},
      {in_backward, kNeeds, {one_optimizer}, "backward runs one optimizer's update", merge_groups},
      {in_backward, kExcludes, {unfused, lamb},
       "it needs whole tensors, and backward updates a shard at a time",
       "use torch's SGD, Adam or AdamW"},

      {delayed, kExcludes, {max_grad_norm},
       "clipping needs all of a batch's gradients, and each stage updates as soon as it has its own",
       "use a synchronous schedule"},
      {delayed, kExcludes, {fp16},
       "an overflow must skip the step on all stages, and each updates as soon as it has its "
       "gradients", "use a synchronous schedule, or bf16"},
      {delayed, kExcludes, {local_sgd, served}, "each takes the step in its own way"},
      {delayed_stages, kExcludes, {coupling},
       "the stages step at different times, and one parameter's update may need another's",
       R"(use one of torch's optimizers, or schedule="1f1b")"},

      {local_sgd, kExcludes, {served}, "each takes the step in its own way"},

      {served, kExcludes, {stage_below_3},
       "every rank has whole weights and gradients, and the server shards the rest",
       "leave stage unset"},
      {served, kExcludes, {fp16}, "ranks at different steps would have different loss scales",
       "use bf16"},
      {served, kExcludes, {pipeline, tensor},
       "each part of the model would have a server that takes gradients in its own order, so the "
       "parts would get different updates and their shared weights would drift apart",
       "leave one out, or use average_every="},
      {served, kExcludes, {shard_within},
       "each group's server would need every rank's gradients, in one order, to stay equal",
       "in its place use host_copy=True, to fetch weights within a host"},
      {served, kNeeds, {one_optimizer}, "the server runs one optimizer's update", merge_groups},
      {served, kExcludes, {unfused},
       "the server updates on a thread of its own, which cannot run the optimizer's step",
       use_fused},
  };
  // clang-format on
}

#undef ALIQUOT_SET
#undef ALIQUOT_WHEN

}  // namespace

const std::vector<CompatibilityRule>& compatibility_rules() {
  static const std::vector<CompatibilityRule> kRules = declare_rules();
  return kRules;
}

void check_compatibility(const Options& options, const ModelTraits& model) {
  const auto as_given = [&](const Feature& feature) {
    return feature.option.empty() ? model.optimizer.name : spell_option(options, feature.option);
  };
  for (const CompatibilityRule& rule : compatibility_rules()) {
    if (!rule.feature.is_used(options, model)) continue;
    const bool needs = rule.relation == CompatibilityRule::Relation::kNeeds;
    for (const Feature& other : rule.others) {
      if (other.is_used(options, model) == needs) continue;
      std::string relation =
          needs ? "needs " + other.label : "cannot be used with " + as_given(other);
      std::erase(relation, '`');
      fail<OptionError>(as_given(rule.feature), " ", relation, ": ", rule.reason, "; ",
                        rule.remedy);
    }
  }
}

}  // namespace aliquot
