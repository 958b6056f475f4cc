#include "plan/saved_contents.h"

#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {

at::Tensor SavedContents::share(const c10::Storage& storage) {
  const Unintercepted plain;
  const auto contents_of = [](const at::Tensor& bytes) {
    return std::string_view(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  };
  const at::Tensor copy = whole_storage(storage).clone();
  const size_t hash = std::hash<std::string_view>()(contents_of(copy));
  for (auto [each, end] = copies_.equal_range(hash); each != end; ++each) {
    if (contents_of(each->second) == contents_of(copy)) return each->second;
  }
  return copies_.emplace(hash, copy)->second;
}

}  // namespace aliquot
