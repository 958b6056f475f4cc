// The messages that ranks send each other. All run one build, so values are copied byte for byte.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace aliquot {
namespace codec {

/// A struct takes part by listing its members: `auto fields() { return std::tie(a, b); }`.
template <class T>
concept Record = requires(T& value) {
  value.fields();
};

template <class T>
concept Sequence = requires(T& value) {
  value.resize(0);
};

template <class T>
concept Set = std::same_as<typename T::key_type, typename T::value_type>;

template <class T>
void write(std::string& out, const T& value) {
  if constexpr (Record<T>) {
    std::apply([&](const auto&... field) { (write(out, field), ...); },
               const_cast<T&>(value).fields());
  } else if constexpr (Sequence<T> || Set<T>) {
    write(out, uint64_t{value.size()});
    if constexpr (std::is_same_v<T, std::string>) {
      out += value;
    } else {
      for (const auto& item : value) write(out, item);
    }
  } else {
    static_assert(std::is_trivially_copyable_v<T>);
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
}

inline void require(std::string_view in, uint64_t bytes) {
  if (in.size() < bytes) fail("a message from another rank is cut short; do all run one version?");
}

template <class T>
void read(std::string_view& in, T& value) {
  if constexpr (Record<T>) {
    std::apply([&](auto&... field) { (read(in, field), ...); }, value.fields());
  } else if constexpr (Set<T>) {
    std::vector<typename T::value_type> items;
    read(in, items);
    value = T(items.begin(), items.end());
  } else if constexpr (Sequence<T>) {
    uint64_t size = 0;
    read(in, size);
    require(in, size);
    if constexpr (std::is_same_v<T, std::string>) {
      value = in.substr(0, size);
      in.remove_prefix(size);
    } else {
      value.resize(size);
      for (auto& item : value) read(in, item);
    }
  } else {
    require(in, sizeof(T));
    std::memcpy(&value, in.data(), sizeof(T));
    in.remove_prefix(sizeof(T));
  }
}

}  // namespace codec

template <class T>
std::string encode(const T& value) {
  std::string out;
  codec::write(out, value);
  return out;
}

template <class T>
T decode(std::string_view in) {
  T value{};
  codec::read(in, value);
  return value;
}

}  // namespace aliquot
