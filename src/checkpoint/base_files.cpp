#include "checkpoint/base_files.h"

#include "base/error.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

Source open_checked(const Manifest::Base& base, const Manifest::Base::Tensor& wanted) {
  if (wanted.name.empty()) fail("it was quantised or converted, or is in no file");
  const WeightFiles files{Path(base.path)};
  const auto found = files.tensors.find(wanted.name);
  if (found == files.tensors.end()) fail(base.path, " lacks it");
  Source source = cast(source_of(found->second), scalar_type(wanted.type.dtype, wanted.name));
  if (source.type.shape != wanted.type.shape || checksum_of_values(source) != wanted.checksum)
    fail(base.path, " has changed");
  return source;
}

}  // namespace

std::string checksum_of_values(const Source& source) {
  const Scratch scratch;
  const Source rows = source.in_order({});
  std::string of_chunks;
  for (const Range range : rows.chunks({0, rows.type.count()})) {
    const at::Tensor chunk = rows.chunk(range, scratch);
    of_chunks += to_hex(checksum({static_cast<const char*>(chunk.data_ptr()), chunk.nbytes()}));
  }
  return to_hex(checksum(of_chunks));
}

Source base_source(const Reader& reader, const std::string& key) {
  const Manifest::Base& base = reader.manifest().base;
  const auto opened = std::make_shared<std::optional<Source>>();
  const auto read = [&reader, &base, key, opened](Range range, void* out) {
    try {
      if (!*opened) *opened = open_checked(base, base.tensors.at(key));
    } catch (const Error& error) {
      fail(reader.path().string(), " leaves out the frozen '", key.substr(key.find('/') + 1),
           "', and that cannot be read from its base: ", error.what(), ". Build the model",
           base.path.empty() ? "" : " from what " + base.path + " held,",
           " as it was built then, in that precision, and load the checkpoint into it; or take the "
           "trained weights "
           "alone, with aliquot merge --trainable-only");
    }
    (*opened)->read(range, out);
  };
  return {key, base.tensors.at(key).type, read};
}

}  // namespace aliquot
