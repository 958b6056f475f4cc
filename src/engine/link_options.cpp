#include "engine/link_options.h"

#include "base/error.h"
#include "schedule/program.h"

namespace aliquot {
namespace {

/// An option, and whether it is in use.
using OptionUse = std::pair<std::string, bool>;

void refuse_beside(const OptionUse& option, const std::vector<OptionUse>& others,
                   std::string_view reason) {
  for (const auto& [name, used] : others) {
    if (option.second && used) {
      fail<OptionError>(option.first, " cannot be used with ", name, ": ", reason,
                        "; leave one out");
    }
  }
}

/// Null unless `shard_within` is a number.
const int* group_size(const Options& options) {
  return options.shard_within ? std::get_if<int>(&*options.shard_within) : nullptr;
}

std::string describe_group(const Options& options) {
  if (!options.shard_within) return "None";
  const int* size = group_size(options);
  return size != nullptr ? concat(*size)
                         : concat('"', std::get<std::string>(*options.shard_within), '"');
}

bool has_islands(const Options& options) {
  return options.shard_within || options.average_every;
}

void check_link_values(const Options& options) {
  const int* size = group_size(options);
  if (options.shard_within &&
      (size != nullptr ? *size < 1 : std::get<std::string>(*options.shard_within) != "host")) {
    fail<OptionError>("shard_within=", describe_group(options),
                      " is not \"host\" or a number of ranks of at least 1");
  }
  if (options.compress)
    check_choice("compress", *options.compress, {"weights", "gradients", "both"});
  if (options.average_every && *options.average_every < 1) {
    fail<OptionError>("average_every=", *options.average_every,
                      " is not a number of steps of at least 1");
  }
  if (options.staleness && *options.staleness < 0) {
    fail<OptionError>("staleness=", *options.staleness, " is not a number of steps of at least 0");
  }
  if (options.stage == 3) return;
  if (options.staleness) {
    fail<OptionError>(
        "staleness gives every rank whole gradients and weights, and shards the rest; leave stage=",
        options.stage, " unset");
  }
  if (options.host_copy) {
    fail<OptionError>("host_copy is set, but at stage=", options.stage,
                      " every rank has all the weights already; use stage=3");
  }
  if (options.compress && options.compress != "gradients") {
    fail<OptionError>("compress=\"", *options.compress,
                      "\" shortens the weights that stage=3 gathers, but stage is ", options.stage,
                      "; use compress=\"gradients\"");
  }
}

}  // namespace

void check_link_options(const Options& options) {
  check_link_values(options);
  const OptionUse pipeline{"pipeline", options.pipeline > 1};
  const OptionUse tensor{"tensor", options.tensor > 1};
  const OptionUse delayed{concat("schedule=\"", options.schedule, "\""),
                          is_asynchronous(schedule_named(options.schedule))};
  const OptionUse islands{options.average_every ? "average_every" : "shard_within",
                          has_islands(options)};
  const OptionUse host_copy{"host_copy", options.host_copy};
  const OptionUse staleness{"staleness", options.staleness.has_value()};
  refuse_beside(islands, {delayed}, "its stages update at different times");
  refuse_beside(islands, {host_copy, {"compress", options.compress.has_value()}},
                "the latter needs the state to be sharded across hosts");
  refuse_beside({"average_every", options.average_every.has_value()}, {pipeline, tensor},
                "each group must hold the whole model");
  refuse_beside(staleness, {pipeline, tensor, delayed, islands, host_copy},
                "each rank goes at its own pace, with the whole model");
  refuse_beside(
      staleness, {{"precision=\"fp16\"", options.precision == "fp16"}},
      "ranks at different steps would have different loss scales, which bf16 does not need");
  refuse_beside(staleness,
                {{"memory", options.memory.has_value()},
                 {"offload", options.offload.has_value()},
                 {"offload_optimizer", options.offload_optimizer.has_value()}},
                "the parameter server keeps its state on the device");
}

std::vector<std::string> link_facts(const ModelSpec& model, const Options& options) {
  if (options.staleness &&
      (model.optimizers.size() != 1 || model.optimizers.front().foreign_step)) {
    fail<OptionError>(
        "staleness needs one optimizer that the engine can run while the model computes: torch's "
        "SGD, Adam or AdamW, or aliquot.Lamb");
  }
  const auto or_none = [](const auto& value) { return value ? concat(*value) : "None"; };

  return {"shard_within=" + describe_group(options),
          concat("host_copy=", std::boolalpha, options.host_copy),
          "compress=" + or_none(options.compress),
          "average_every=" + or_none(options.average_every),
          "staleness=" + or_none(options.staleness)};
}

void place_on_hosts(Grid& grid, const Hosts& hosts, const Options& options) {
  grid.seat_by(hosts);
  if (!has_islands(options)) return;
  if (const int* size = group_size(options)) {
    for (int position = 0; position < grid.positions(); ++position) {
      if (grid.data_ranks(position) % *size == 0) continue;
      fail<OptionError>("shard_within=", *size, " does not divide the ", grid.data_ranks(position),
                        " data-parallel ranks; use a number that does, or \"host\"");
    }
    grid.divide_by(*size);
  } else {
    grid.divide_by(hosts);
  }
  grid.apart = options.average_every && !grid.islands.empty();
}

int ranks_that_shard(const Options& options, const Grid& grid, const Hosts& hosts) {
  if (!has_islands(options)) return grid.data;
  const int* size = group_size(options);
  return std::clamp(size != nullptr ? *size : hosts.largest() / grid.tensor, 1, grid.data);
}

}  // namespace aliquot
