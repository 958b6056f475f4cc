// Turns the order in which each pipeline rank computes into its workers' programs.
#pragma once

#include "schedule/program.h"

namespace aliquot {

/// A round: one kind of pass, or an update, for the micro-batches from `first` to `end`, of which
/// each replica takes at most one.
struct PassRound {
  Action::Kind kind = Action::Kind::kForward;
  int stage = 0;
  int64_t first = 0;
  int64_t end = 0;
  int64_t version = 0;
};

/// The order of computation, by pipeline rank. A stage takes its micro-batches in order, both ways.
using Orders = std::vector<std::vector<PassRound>>;

/// By worker: `programs`, continued with `orders` and their sends, receives and kSitOut actions.
/// Passes that come before those in `orders` count as done.
///
/// It runs the rounds on a simulated clock, and the sender places the matching receive. So every
/// program is a part of one sequence, in which a transfer is one event, and none can deadlock.
std::vector<Program> lower(const PipelineShape& shape, const Orders& orders,
                           std::vector<Program> programs = {});

}  // namespace aliquot
