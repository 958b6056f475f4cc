#include "plan/questions.h"

#include <numeric>

#include "base/error.h"
#include "plan/present.h"
#include "plan/search.h"
#include "plan/transformer.h"
#include "report/files.h"

namespace aliquot {
namespace {

constexpr int64_t kMostRowsPlanned = 1 << 24;

void check_plan_options(const PlanOptions& options) {
  for (const auto& [name, count] : {std::pair("batch", options.batch.value_or(1)),
                                    std::pair("micro_batch", options.micro_batch),
                                    std::pair("sequence", options.sequence.value_or(1))}) {
    if (count < 1 || count > kMostRowsPlanned)
      fail<OptionError>(name, "=", count, " is not from 1 to ", kMostRowsPlanned);
  }
  if (options.batch.value_or(options.micro_batch) % options.micro_batch != 0) {
    fail<OptionError>("batch=", *options.batch,
                      " is not a multiple of micro_batch=", options.micro_batch);
  }
  if (options.optimizer_floats < 0 || options.optimizer_floats > 3) {
    fail<OptionError>("optimizer_floats=", options.optimizer_floats,
                      " is not from 0 to 3; Adam has 2, and SGD with momentum 1");
  }
  if (options.classic && options.precision == "fp32") {
    fail<OptionError>(
        "classic counts mixed precision, as the ZeRO paper does; leave precision out");
  }
  if (options.offload) check_offload_name(*options.offload);
  const Config config = resolve({.stage = options.stage.value_or(3),
                                 .offload_dir = options.offload_dir,
                                 .activations = options.activations,
                                 .pipeline = options.pipeline.value_or(1),
                                 .schedule = options.schedule,
                                 .tensor = options.tensor.value_or(2),
                                 .tensor_plan = options.tensor_plan});
  Options axes{.stage = options.stage.value_or(3)};
  axes.context = options.context.value_or(1);
  if (options.experts != 1) axes.experts = options.experts;
  resolve(axes);
  if (is_asynchronous(config.pipeline.schedule)) {
    fail<OptionError>("schedule=\"", options.schedule,
                      "\" changes the result, and plans cover only the schedules that do not");
  }
  check_report_files(options.files);
}

/// The least number up to `most` that `will_do`, taking those above it to do as well.
std::optional<int64_t> least_that(const std::function<bool(int64_t)>& will_do, int64_t too_few,
                                  int64_t most) {
  int64_t enough = too_few + 1;
  for (; enough > most || !will_do(enough); enough = std::min(2 * enough, most)) {
    if (enough >= most) return std::nullopt;
    too_few = enough;
  }
  while (enough - too_few > 1) {
    const int64_t middle = (too_few + enough) / 2;
    (will_do(middle) ? enough : too_few) = middle;
  }
  return enough;
}

/// Tries each number of ranks on one host, and then whole hosts, by changing the search's
/// `hardware`.
int fewest_ranks(LayoutSearch& search, const ModelTrace& model, Hardware& hardware,
                 const PlanOptions& options) {
  const int group = options.pipeline.value_or(1) * options.tensor.value_or(1) *
                    std::lcm(options.context.value_or(1), options.experts.value_or(1));
  const int host = std::lcm(hardware.cluster.ranks_per_host, group);
  const Layout whole(model.blueprint.specs, 1, kMiB << 20, Cut::kEven);
  const auto state =
      static_cast<double>(predict_state(whole, {}, 0, options.optimizer_floats).total());
  const auto will_do = [&](int64_t ranks) {
    hardware.cluster.ranks = static_cast<int>(ranks);
    return hardware.cluster.device_memory > hardware.overhead_bytes() &&
           state <= static_cast<double>(ranks) * capacity_for_state(hardware, options) &&
           search.any_fits();
  };
  for (int ranks = group; ranks <= host; ranks += group) {
    if (will_do(ranks)) return ranks;
  }
  const std::optional<int64_t> hosts =
      least_that([&](int64_t count) { return will_do(count * host); }, 1, kMostRanksPlanned / host);
  if (!hosts) {
    fail<OptionError>("no layout fits on up to ", kMostRanksPlanned,
                      " of these devices; plan for some ranks to see what takes the memory");
  }
  return static_cast<int>(*hosts * host);
}

Plan plan_on(const ModelSource& source, Hardware hardware, const PlanOptions& options,
             std::string finding) {
  const ModelTrace model = trace_model(source, hardware, options);
  LayoutSearch search(model, hardware, options);
  if (options.fewest) {
    hardware.cluster.ranks = fewest_ranks(search, model, hardware, options);
    finding = concat("The fewest ranks that will do: ", hardware.cluster.ranks, ".");
  }
  Plan plan{model.parameter_count, hardware.cluster};
  plan.layouts = search.layouts();
  plan.model_state_bytes = search.state_bytes();
  present(plan, {source, model, hardware, options, hardware.overhead_bytes() + model.lasting_bytes,
                 search.notes()});
  if (!finding.empty()) plan.text = finding + "\n\n" + plan.text;
  if (options.files.report || options.files.trace) {
    Timeline timeline = search.picture(plan.layouts.front());
    timeline.text = plan.text + "\n\n" + timeline.text;
    write_report_files(timeline, options.files);
  }
  return plan;
}

}  // namespace

Plan plan_model(const ModelSource& source, const Cluster& cluster, const PlanOptions& options) {
  check_plan_options(options);
  return plan_on(source, hardware_of(cluster, options), options, "");
}

Plan plan(int64_t parameters, const Cluster& cluster, const PlanOptions& options) {
  return plan_model(transformer_of(parameters, options), cluster, options);
}

Plan plan_largest(const Cluster& cluster, const PlanOptions& options) {
  return plan_largest_of({[&](int64_t size) { return transformer_of(size, options); }}, cluster,
                         options);
}

Plan plan_largest_of(const ModelFamily& family, const Cluster& cluster,
                     const PlanOptions& options) {
  check_plan_options(options);
  if (options.fewest)
    fail<OptionError>("largest is for a given cluster, and fewest for a given model; ask for one");
  const Hardware hardware = hardware_of(cluster, options);
  Hardware untimed = hardware;
  untimed.here = false;
  // Sizes go down from one that cannot fit, in steps of 1%. They have three figures.
  const int trained = (hardware.precision == Format::kF32 ? 8 : 6) + 4 * options.optimizer_floats;
  const double bytes = family.least_bytes > 0 ? family.least_bytes : trained;
  const double most =
      std::min<double>(kMostParametersPlanned,
                       hardware.cluster.ranks * capacity_for_state(hardware, options) / bytes);
  const auto size_at = [&](int64_t step) {
    const double size = std::max<double>(kFewestParametersPlanned, most * std::pow(0.99, step));
    const double unit = std::pow(10, std::floor(std::log10(size)) - 2);
    return std::llround(std::floor(size / unit) * unit);
  };
  const auto fits = [&](int64_t step) {
    const ModelTrace model = trace_model(family.of_size(size_at(step - 1)), untimed, options);
    return LayoutSearch(model, untimed, options).any_fits();
  };
  const auto steps = std::llround(std::log(kFewestParametersPlanned / most) / std::log(0.99)) + 2;
  const std::optional<int64_t> step = least_that(fits, 0, steps);
  if (!step) {
    fail<OptionError>("no model fits this cluster with micro-batches of this size; ",
                      "try a smaller sequence or micro_batch");
  }
  const int64_t size = size_at(*step - 1);
  return plan_on(family.of_size(size), hardware, options,
                 concat("The largest model that fits has ", format_count(size), " parameters",
                        size == kMostParametersPlanned ? ", where the search stops." : "."));
}

}  // namespace aliquot
