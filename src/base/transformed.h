#pragma once

#include <functional>
#include <vector>

namespace aliquot {

/// What `function`, which may be a pointer to a member, gives for each of `items`, in order.
template <class Items, class Function>
auto transformed(Items&& items, const Function& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *items.begin()))>> results;
  results.reserve(items.size());
  for (auto& item : items) results.push_back(std::invoke(function, item));
  return results;
}

}  // namespace aliquot
