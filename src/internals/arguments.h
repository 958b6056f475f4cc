#pragma once

#include <ATen/core/List.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace aliquot {

using BoxedList = c10::impl::GenericList;
using BoxedDict = c10::impl::GenericDict;

/// The boxed arguments of one operator call.
using Arguments = std::span<c10::IValue>;
using ConstArguments = std::span<const c10::IValue>;

/// Calls `visit(position, tensor)` for every defined tensor, in lists too.
template <class Visit>
void for_each_tensor(ConstArguments arguments, const Visit& visit) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& argument = arguments[position];
    for (const c10::IValue& item :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (item.isTensor() && item.toTensor().defined()) visit(position, item.toTensor());
    }
  }
}

/// Replaces every defined tensor with `change(position, tensor)`. Callers' lists stay as they were.
template <class Change>
void replace_tensors(Arguments arguments, const Change& change) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    c10::IValue& argument = arguments[position];
    if (argument.isTensorList() || argument.isOptionalTensorList()) {
      const BoxedList items = argument.toList().copy();
      for (size_t i = 0; i < items.size(); ++i) {
        const c10::IValue& item = items.get(i);
        if (item.isTensor() && item.toTensor().defined()) {
          items.set(i, change(position, item.toTensor()));
        }
      }
      argument = items;
    } else if (argument.isTensor() && argument.toTensor().defined()) {
      argument = change(position, argument.toTensor());
    }
  }
}

/// Where `results` have the second tensor of a pair, which took the first's place, puts that back.
inline void restore_originals(Arguments results,
                              std::span<const std::pair<at::Tensor, at::Tensor>> swapped) {
  replace_tensors(results, [&](size_t, const at::Tensor& tensor) {
    for (const auto& [original, substitute] : swapped) {
      if (tensor.is_same(substitute)) return original;
    }
    return tensor;
  });
}

}  // namespace aliquot
