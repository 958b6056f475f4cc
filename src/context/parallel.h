#pragma once

// Where context parallelism begins in an unedited model. All that follows is in src/tiles; see
// [Note: context parallelism].

#include "tiles/context_group.h"

namespace aliquot {

/// Null without context parallelism. While the result lives, the layers of a model whose workspace
/// has it split their inputs among the ranks.
std::shared_ptr<tiles::ContextGroup> run_context_parallel(const std::shared_ptr<Mesh>& mesh);

}  // namespace aliquot
