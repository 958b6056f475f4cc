#include "checkpoint/rank_file.h"

#include <charconv>
#include <iomanip>

#include "base/error.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

SafetensorsHeader::Tensor describe_slice(const Slice& slice, const TensorType& type) {
  const bool pairs = type.dtype == "C128";
  return {concat(slice.key, "[", slice.range.begin, ":", slice.range.end, "]"),
          pairs ? "F64" : type.dtype,
          {slice.range.size() * (pairs ? 2 : 1)}};
}

/// Nothing unless `tensor` is a slice of one of the manifest's.
std::optional<Slice> identify(const SafetensorsHeader::Tensor& tensor, const Manifest& manifest) {
  const std::string& name = tensor.name;
  const size_t bracket = name.rfind('[');
  const size_t colon = name.find(':', bracket);
  if (colon == std::string::npos) return std::nullopt;
  Slice slice{name.substr(0, bracket), {}};
  std::from_chars(name.data() + bracket + 1, name.data() + colon, slice.range.begin);
  std::from_chars(name.data() + colon + 1, name.data() + name.size(), slice.range.end);
  const auto type = manifest.tensors.find(slice.key);
  if (type == manifest.tensors.end() || slice.range.begin < 0 || slice.range.empty() ||
      slice.range.end > type->second.count() || tensor.bytes.size() > kSliceBytes) {
    return std::nullopt;
  }
  const SafetensorsHeader::Tensor expected = describe_slice(slice, type->second);
  if (expected.name != name || expected.dtype != tensor.dtype || expected.shape != tensor.shape) {
    return std::nullopt;
  }
  return slice;
}

/// The header of a file of the save `id`, and its checksum.
std::pair<SafetensorsHeader, std::string> read_rank_header(const File& file, int rank,
                                                           const std::string& id) {
  const Path& path = file.path();
  const std::string bytes = read_header_bytes(file);
  SafetensorsHeader header = parse_header(bytes, file.size(), path);
  if (header.metadata["checkpoint"] != id) {
    fail(path.string(), " is damaged, or belongs to another save than the rest of its folder");
  }
  if (header.metadata["rank"] != std::to_string(rank)) {
    fail(path.string(), " is damaged, or is another rank's file under this name");
  }
  return {std::move(header), to_hex(checksum(bytes))};
}

}  // namespace

Path rank_file_path(const Path& checkpoint, int rank) {
  return checkpoint / concat("rank-", std::setfill('0'), std::setw(5), rank, ".safetensors");
}

void write_rank_file(const Path& checkpoint, int rank, const Manifest& manifest,
                     std::vector<OutgoingSlice> slices) {
  const auto type_of = [&](const Slice& slice) -> auto& {
    return manifest.tensors.at(slice.key);
  };
  // The format allows no padding, so this is what keeps every slice aligned.
  std::ranges::stable_sort(slices, std::greater(),
                           [&](const Slice& slice) { return type_of(slice).element_bytes(); });
  SafetensorsHeader header{{}, {{"checkpoint", manifest.id}, {"rank", std::to_string(rank)}}};
  for (const Slice& slice : slices) header.tensors.push_back(describe_slice(slice, type_of(slice)));
  std::string& checksums = header.metadata["checksums"];
  checksums.assign(kHexDigits * slices.size(), '0');
  const int64_t start = std::ssize(header.lay_out());

  NewFile file(rank_file_path(checkpoint, rank),
               slices.empty() ? start : header.tensors.back().bytes.end);
  std::vector<std::byte> scratch(kSliceBytes);
  checksums.clear();
  for (size_t i = 0; i < slices.size(); ++i) {
    const Range bytes = header.tensors[i].bytes;
    const void* data = slices[i].bytes(scratch.data());
    checksums += to_hex(checksum(data, bytes.size()));
    file.write(bytes.begin, data, bytes.size());
  }
  file.write(0, header.lay_out().data(), start);
  file.finish();
}

Manifest::RankFile measure_rank_file(const Path& checkpoint, int rank, const std::string& id) {
  const File file(rank_file_path(checkpoint, rank));
  return {file.size(), read_rank_header(file, rank, id).second};
}

std::vector<StoredSlice> list_slices(const File& file, int rank, const Manifest& manifest) {
  const std::string name = file.path().string();
  auto [header, header_checksum] = read_rank_header(file, rank, manifest.id);
  const std::string& checksums = header.metadata["checksums"];
  if (file.size() != manifest.files[rank].bytes ||
      header_checksum != manifest.files[rank].header_checksum ||
      checksums.size() != kHexDigits * header.tensors.size()) {
    fail(name, " is damaged: its header does not match the manifest");
  }
  std::vector<StoredSlice> slices;
  for (const SafetensorsHeader::Tensor& tensor : header.tensors) {
    const auto slice = identify(tensor, manifest);
    if (!slice) fail(name, " is damaged: '", tensor.name, "' is no slice of the checkpoint's");
    slices.push_back(
        {*slice, rank, tensor.bytes, checksums.substr(kHexDigits * slices.size(), kHexDigits)});
  }
  return slices;
}

}  // namespace aliquot
