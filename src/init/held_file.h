#pragma once

#include "checkpoint/tensors.h"

namespace aliquot {

/// Keeps the tensor's files open, so it can be read once they are removed or replaced, as
/// `save_pretrained` does to the folder that its model came from. Reading throws if a file has been
/// written. Its name says which files they are. Not thread-safe.
Source held_source(const FileTensor& tensor);

}  // namespace aliquot
