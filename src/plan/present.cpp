#include "plan/present.h"

#include <iomanip>

#include "base/error.h"
#include "io/json.h"
#include "plan/search.h"
#include "report/markup.h"

namespace aliquot {
namespace {

constexpr size_t kBestListed = 8;

using OrderedJson = nlohmann::ordered_json;
using Cells = std::vector<std::string>;

std::string dumped(const OrderedJson& value, int indent = -1) {
  return value.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
}

/// Rounds to three figures, and writes that without an exponent.
std::string rounded(double value) {
  if (value == 0) return "0";
  const int places = std::clamp(2 - static_cast<int>(std::floor(std::log10(value))), 0, 6);
  std::string text = concat(std::fixed, std::setprecision(places), value);
  if (places > 0) text.erase(text.find_last_not_of('0') + 1);
  return text.ends_with('.') ? text.substr(0, text.size() - 1) : text;
}

bool keeps_activations(const Options& options) {
  return activation_policy_of(resolve(options)) == ActivationPolicy{};
}

std::string activations_name(const Forecast& forecast) {
  return forecast.tile_bytes > 0 ? "tile" : forecast.options.activations.value_or("keep");
}

OrderedJson keywords_of(const Options& options) {
  OrderedJson keywords{{"stage", options.stage}, {"precision", options.precision}};
  if (options.pipeline > 1) keywords["pipeline"] = options.pipeline;
  if (options.schedule != Options().schedule) keywords["schedule"] = options.schedule;
  if (options.tensor > 1) keywords["tensor"] = options.tensor;
  for (const auto& [pattern, style] : options.tensor_plan) keywords["tensor_plan"][pattern] = style;
  if (options.context > 1) keywords["context"] = options.context;
  if (options.experts) keywords["experts"] = *options.experts;
  if (!options.expert_modules.empty()) keywords["expert_modules"] = options.expert_modules;
  if (options.offload) keywords["offload"] = *options.offload;
  if (options.offload_optimizer) keywords["offload_optimizer"] = *options.offload_optimizer;
  if (options.offload_dir) keywords["offload_dir"] = *options.offload_dir;
  if (options.memory) {
    keywords["memory"] = concat(*options.memory / kMiB, "MiB");
    return keywords;
  }
  Options by_default = options;
  by_default.activations.reset();
  // A reader takes its absence to mean "keep", and GPipe recomputes by default.
  if (!keeps_activations(options) || !keeps_activations(by_default))
    keywords["activations"] = options.activations.value_or("keep");
  return keywords;
}

// JSON's strings and objects are Python's too.
std::string arguments_of(const Options& options) {
  std::string text;
  const OrderedJson keywords = keywords_of(options);
  for (const auto& entry : keywords.items())
    text += concat(", ", entry.key(), "=", dumped(entry.value()));
  return text;
}

std::string call_of(const Options& options, const ModelTrace& model) {
  std::string call;
  if (model.reference) {
    call = concat("reference, _ = aliquot.prepare(reference",
                  arguments_of(reference_options(options)), ")\n");
  }
  return call + "model, optimizer = aliquot.prepare(model, optimizer" + arguments_of(options) +
         (options.pipeline > 1 || options.memory ? ", example=(loss_fn, micro_batch))" : ")");
}

OrderedJson data_of(const Forecast& forecast, const ModelTrace& model) {
  const Options& options = forecast.options;
  return {{"stage", options.stage},
          {"pipeline", options.pipeline},
          {"tensor", options.tensor},
          {"context", options.context},
          {"experts", options.experts.value_or(1)},
          {"offload", offload_name(options)},
          {"activations", activations_name(forecast)},
          {"data_size", forecast.data_size},
          {"micro_batches", forecast.micro_batches},
          {"peak",
           {{"bytes", forecast.peak.bytes},
            {"by_kind", forecast.peak.by_kind},
            {"cause", forecast.peak.cause}}},
          {"host_bytes", forecast.host_bytes},
          {"disk_bytes", forecast.disk_bytes},
          {"tile_bytes", forecast.tile_bytes},
          {"tiled_bytes", forecast.tiled_bytes},
          {"traffic", forecast.traffic},
          {"collectives", forecast.collectives},
          {"bubble", forecast.bubble},
          {"seconds", forecast.seconds},
          {"fits", forecast.fits},
          {"options", keywords_of(options)},
          {"reference_options",
           model.reference ? keywords_of(reference_options(options)) : OrderedJson()},
          {"call", forecast.call}};
}

int64_t batch_of(const PlanInputs& inputs) {
  return inputs.options.batch.value_or(inputs.options.micro_batch * inputs.hardware.cluster.ranks);
}

std::string json_of(const Plan& plan, const PlanInputs& inputs) {
  const Cluster& cluster = plan.cluster;
  const std::optional<int64_t> sequence = inputs.source.sequence;
  OrderedJson data{{"model", inputs.source.name},
                   {"parameters", plan.parameters},
                   {"trained_parameters", inputs.model.trained_count},
                   {"quantised_parameters", inputs.model.built.quantised_weights},
                   {"precision", precision_name(inputs.hardware.precision)},
                   {"batch", batch_of(inputs)},
                   {"micro_batch", inputs.options.micro_batch},
                   {"sequence", sequence ? OrderedJson(*sequence) : OrderedJson()},
                   {"cluster",
                    {{"device", cluster.device},
                     {"ranks", cluster.ranks},
                     {"ranks_per_host", cluster.ranks_per_host}}},
                   {"overhead_bytes", inputs.overhead_bytes}};
  for_each_figure([&](const char* name, auto member) { data["cluster"][name] = cluster.*member; });
  for (size_t stage = 0; stage < plan.model_state_bytes.size(); ++stage)
    data["model_state_bytes"][concat(stage)] = plan.model_state_bytes.at(stage);
  for (const Forecast& forecast : plan.layouts)
    data["layouts"].push_back(data_of(forecast, inputs.model));
  data["notes"] = inputs.notes;
  return dumped(data, 2);
}

/// Nothing, if all parameters are trained and there is no reference.
std::string describe_tuning(const ModelTrace& model) {
  std::vector<std::string> facts;
  if (model.trained_count < model.parameter_count)
    facts.push_back(format_count(model.trained_count) + " parameters are trained");
  if (model.built.quantised_weights > 0)
    facts.push_back(format_count(model.built.quantised_weights) + " are quantised");
  if (model.reference) {
    int64_t bytes = 0;
    for (const ParameterSpec& spec : model.reference->blueprint.specs)
      bytes += spec.numel() * spec.element_bytes;
    facts.push_back("the reference has " + format_bytes(bytes) + " of weights");
  } else if (model.built.runs_reference) {
    facts.emplace_back("the reference is the model with its adapters off");
  }
  return facts.empty() ? "" : "\nTuning:  " + join_words(facts, "and");
}

std::string describe_inputs(const Plan& plan, const PlanInputs& inputs) {
  const Hardware& hardware = inputs.hardware;
  const Cluster& cluster = plan.cluster;
  const auto rate = [](double bytes) { return rounded(bytes / 1e9) + " GB/s"; };
  const std::optional<int64_t> sequence = inputs.source.sequence;
  std::string text =
      concat("Model:   ", printable(inputs.source.name), ", with ", format_count(plan.parameters),
             " parameters in ", precision_name(hardware.precision), describe_tuning(inputs.model),
             "\nBatch:   ", counted(batch_of(inputs), "row"),
             sequence ? " of " + counted(*sequence, "token") : "", " a step, in micro-batches of ",
             inputs.options.micro_batch, "\nCluster: ", counted(cluster.ranks, "rank"), " (",
             cluster.device, "), ", hardware.local_ranks(), " a host. A rank has ",
             format_bytes(cluster.device_memory), ", of which ",
             format_bytes(inputs.overhead_bytes), " is set aside, and ",
             rounded(cluster.flops / 1e12), " TFLOP/s\nLinks:   ", rate(cluster.within_host),
             " within a host, ", rate(cluster.between_hosts), " between hosts");
  if (!hardware.device.is_cpu()) {
    text += concat(", ", rate(cluster.to_host), " to a host's ", format_bytes(cluster.host_memory));
  }
  if (cluster.to_disk > 0) text += concat(", ", rate(cluster.to_disk), " to its disk");
  text += concat("\nState:   ", inputs.options.classic ? "as the ZeRO paper counts it, " : "",
                 "a rank at stage ");
  for (size_t stage = 0; stage < plan.model_state_bytes.size(); ++stage) {
    text += concat(stage == 0 ? "" : ", ", stage, ": ",
                   rounded(static_cast<double>(plan.model_state_bytes.at(stage)) / 1e9), " GB");
  }
  return text + "\n";
}

/// The best layouts; and for comparison, those with the least model parallelism that neither
/// offload nor recompute.
std::vector<const Forecast*> layouts_to_list(const Plan& plan) {
  const auto parallelism = [](const Forecast& each) {
    return each.options.pipeline * each.options.tensor * each.options.context *
           each.options.experts.value_or(1);
  };
  const int simplest = parallelism(std::ranges::min(plan.layouts, {}, parallelism));
  std::vector<const Forecast*> listed;
  for (const Forecast& each : plan.layouts) {
    const bool plain = !resolve(each.options).offload && activations_name(each) == "keep";
    if (listed.size() < kBestListed || (plain && parallelism(each) == simplest))
      listed.push_back(&each);
  }
  return listed;
}

std::string table_of(const Plan& plan) {
  const std::vector<const Forecast*> listed = layouts_to_list(plan);
  const bool large = listed.front()->peak.bytes >= 2048 * kMiB;
  const auto size = [&](int64_t bytes) {
    const double value = static_cast<double>(bytes) / (large ? 0x1p30 : 0x1p20);
    return bytes == 0 ? "-" : concat(std::fixed, std::setprecision(value < 99.95 ? 1 : 0), value);
  };
  std::vector<Cells> rows{{"stage", "pipeline", "tensor", "offload", "activations", "| weights",
                           "grads", "optim", "buffers", "activ", "total", "| within", "between",
                           "host", "disk", "| bubble", "s/step", "fits"}};
  for (const Forecast* each : listed) {
    const Options& options = each->options;
    const auto kind = [&](const char* name) { return each->peak.by_kind.at(name); };
    const auto link = [&](const char* name) { return size(each->traffic.at(name)); };
    rows.push_back({concat(options.stage), concat(options.pipeline), concat(options.tensor),
                    offload_name(options), activations_name(*each), size(kind("weights")),
                    size(kind("gradients")), size(kind("master") + kind("optimizer")),
                    size(kind("buffers")), size(kind("activations")), size(each->peak.bytes),
                    link("within_host"), link("between_hosts"), link("host"), link("disk"),
                    concat(std::lround(100 * each->bubble), "%"), rounded(each->seconds),
                    each->fits ? "yes" : "no"});
  }
  // The axes that few layouts have get a column only if one that is listed has them.
  const auto add_column = [&](const char* name, const auto& degree_of) {
    if (std::ranges::none_of(listed, [&](const Forecast* each) { return degree_of(*each) > 1; }))
      return;
    const auto column = std::ranges::find(rows.front(), "offload") - rows.front().begin();
    for (size_t row = 0; row < rows.size(); ++row) {
      rows[row].insert(rows[row].begin() + column,
                       row == 0 ? name : concat(degree_of(*listed[row - 1])));
    }
  };
  add_column("context", [](const Forecast& each) { return each.options.context; });
  add_column("experts", [](const Forecast& each) { return each.options.experts.value_or(1); });
  std::vector<std::string> lines(rows.size());
  std::string above;
  for (size_t column = 0; column < rows.front().size(); ++column) {
    const std::string& head = rows.front()[column];
    int width = 0;
    for (const Cells& row : rows) width = std::max(width, static_cast<int>(row[column].size()));
    if (head == "| weights" || head == "| within") {
      above.resize(lines.front().size() + 1 + width - head.size(), ' ');
      above += concat(head == "| weights" ? "| a rank's peak, " : "| its traffic, ",
                      large ? "GiB" : "MiB");
    }
    for (size_t row = 0; row < rows.size(); ++row)
      lines[row] += concat(column > 0 ? " " : "", std::setw(width), rows[row][column]);
  }
  for (const std::string& line : lines) above += "\n" + line;
  const size_t hidden = plan.layouts.size() - listed.size();
  return above + (hidden > 0 ? concat("\n(and ", hidden, " more in the JSON)\n") : "\n");
}

std::string advice_of(const Forecast& best, const PlanInputs& inputs) {
  std::string text = best.fits ? "# The quickest that fits. "
                               : "# No layout fits; this takes the least of a device. ";
  text += concat("Its peak is ", format_bytes(best.peak.bytes), ", in ", printable(best.peak.cause),
                 ".\n");
  if (best.tile_bytes > 0) {
    text += concat("# Tensors over ", format_bytes(best.tile_bytes), " exist only as tiles",
                   best.tiled_bytes > 0
                       ? ", of which up to " + format_bytes(best.tiled_bytes) + " is stored"
                       : "",
                   ".\n");
  }
  if (best.host_bytes + best.disk_bytes > 0) {
    std::vector<std::string> places;
    if (best.host_bytes > 0) places.push_back(format_bytes(best.host_bytes) + " on its host");
    if (best.disk_bytes > 0) places.push_back(format_bytes(best.disk_bytes) + " on the disk");
    const bool too_much = !best.fits && best.peak.bytes + inputs.overhead_bytes <=
                                            inputs.hardware.cluster.device_memory;
    text += concat("# A rank also keeps ", join_words(places, "and"),
                   too_much ? ", which is more than there is room for.\n" : ".\n");
  }
  if (best.micro_batches > 1 || best.options.pipeline > 1 || best.options.context > 1) {
    text += concat("# Give aliquot.train_step ", counted(best.micro_batches, "micro-batch"),
                   best.data_size == 1 ? ", the same on every rank.\n"
                                       : concat(" of this rank's part of the data, one of ",
                                                best.data_size, "; see aliquot.layout.\n"));
  }
  return text + best.call;
}

}  // namespace

std::string format_count(int64_t count) {
  constexpr std::array kSuffixes{"", "K", "M", "B", "T"};
  auto value = static_cast<double>(count);
  size_t suffix = 0;
  for (; value >= 999.5 && suffix + 1 < kSuffixes.size(); ++suffix) value /= 1000;
  return rounded(value) + kSuffixes.at(suffix);
}

void present(Plan& plan, const PlanInputs& inputs) {
  for (Forecast& forecast : plan.layouts) forecast.call = call_of(forecast.options, inputs.model);
  plan.json = json_of(plan, inputs);
  plan.text = describe_inputs(plan, inputs) + "\n" + table_of(plan);
  for (const std::string& note : inputs.notes) plan.text += "Left out: " + printable(note) + "\n";
  plan.text += "\n" + advice_of(plan.layouts.front(), inputs);
}

}  // namespace aliquot
