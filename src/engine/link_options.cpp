#include "engine/link_options.h"

#include "base/error.h"

namespace aliquot {
namespace {

/// Null unless `shard_within` is a number.
const int* group_size(const Options& options) {
  return options.shard_within ? std::get_if<int>(&*options.shard_within) : nullptr;
}

bool has_islands(const Options& options) {
  return options.shard_within || options.average_every;
}

}  // namespace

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
