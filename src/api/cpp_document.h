// Between libtorch's values and a checkpoint's documents.
#pragma once

#include <ATen/core/ivalue.h>

#include "checkpoint/tensors.h"

namespace aliquot {

using Fields = std::map<std::string, c10::IValue>;

/// Takes None, bools, numbers, strings, tensors, and lists, tuples and dicts of them. `what` names
/// the whole in errors.
Document to_document(const Fields& fields, const std::string& what);
/// A tensor that the document lacks becomes None.
Fields from_document(const Document& document);

}  // namespace aliquot
