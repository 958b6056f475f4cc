// Whether a checkpoint is of the model and optimizers that it is to be loaded into.
#pragma once

#include "model/state.h"

namespace aliquot {

/// The checkpoint's entry for each of `entries`. Throws, listing all that do not fit. The names in
/// `open` may have any shape, or be only in the checkpoint.
std::vector<const Manifest::Entry*> match_model(const Reader& reader,
                                                const std::vector<StateEntry>& entries,
                                                const std::set<std::string>& open);

/// Throws unless the checkpoint has these optimizers, with the same parameters in each group.
void match_optimizers(const Reader& reader, const std::vector<Manifest::Optimizer>& optimizers);

}  // namespace aliquot
