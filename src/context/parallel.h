#pragma once

// Where context parallelism begins in an unedited model. All that follows is in src/tiles; see
// [Note: context parallelism].

#include "dispatch/call.h"
#include "tiles/context_group.h"
#include "tiles/sharding.h"

namespace aliquot {

/// How a layer that is given its input whole splits it. Without runs if the input has no sequence
/// and no spatial dimension.
Split split_of_input(const Call& call, int ranks);

/// Null without context parallelism. While the result lives, the layers of a model whose workspace
/// has it split their inputs among the ranks.
std::shared_ptr<tiles::ContextGroup> run_context_parallel(const std::shared_ptr<Mesh>& mesh);

}  // namespace aliquot
