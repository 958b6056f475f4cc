// Turns the order in which each position computes into its workers' programs.
#pragma once

#include "schedule/program.h"

namespace aliquot {

/// One kind of pass, or an update, for micro-batches of which a replica has one at the most.
struct Turn {
  Action::Kind kind = Action::Kind::kForward;
  int stage = 0;
  int64_t first = 0;
  int64_t end = 0;
  int64_t version = 0;
};

/// By position. Each stage takes its micro-batches in order, both ways.
using Orders = std::vector<std::vector<Turn>>;

/// Appends to `programs`, which are by worker, and adds the sends, receives and sitting out. Passes
/// that come before those in `orders` count as done.
///
/// It runs the turns on a simulated clock, and the sender places the matching receive. So every
/// program is a part of one sequence, in which a transfer is one event, and none can deadlock.
void lower(const PipelineShape& shape, const Orders& orders, std::vector<Program>& programs);

}  // namespace aliquot
