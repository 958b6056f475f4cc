// [Note: a base]
// A checkpoint may leave out frozen parameters that a model has from elsewhere, as adapters' base
// model. It keeps each one's checksum, and its name in the base's files if they have it as it is.
#pragma once

#include "checkpoint/tensors.h"

namespace aliquot {

/// Of the values, row by row, whatever their order in `source`.
std::string checksum_of_values(const Source& source);

/// The tensor that `key` of the checkpoint's base stands for. Its first read throws unless the
/// base's files have those values.
Source base_source(const Reader& reader, const std::string& key);

}  // namespace aliquot
