#include "io/safetensors.h"

#include <bit>
#include <cstring>

#include "base/error.h"
#include "io/json.h"

namespace aliquot {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are read and written in place");

constexpr int64_t kLengthBytes = 8;
/// The format's own limit.
constexpr uint64_t kLongestHeader = 100'000'000;
/// So that counts of bits and bytes, and sums of them, cannot overflow.
constexpr int64_t kMostElements = int64_t{1} << 54;
constexpr const char* kMetadata = "__metadata__";

template <class... Parts>
[[noreturn]] void refuse_file(const Path& path, const Parts&... why) {
  fail(path.string(), " is not a sound safetensors file: ", why...);
}

std::optional<Shape> read_sizes(const Json& entry, const char* field) {
  if (!entry.contains(field) || !entry[field].is_array()) return std::nullopt;
  Shape sizes;
  for (const Json& size : entry[field]) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

SafetensorsHeader::Tensor read_tensor(const std::string& name, const Json& entry,
                                      const Path& path) {
  const auto shape = read_sizes(entry, "shape");
  const auto offsets = read_sizes(entry, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || !entry.contains("dtype") ||
      !entry["dtype"].is_string()) {
    refuse_file(path, "'", name, "' lacks a proper dtype, shape or data_offsets");
  }
  SafetensorsHeader::Tensor tensor{name, entry["dtype"], *shape, {(*offsets)[0], (*offsets)[1]}};
  const int bits = bits_of_dtype(tensor.dtype);
  if (bits == 0) refuse_file(path, "'", name, "' has the unknown dtype ", entry["dtype"]);
  const auto count = count_elements(tensor.shape);
  if (!count || *count * bits % 8 != 0 || *count * bits / 8 != tensor.bytes.size()) {
    refuse_file(path, "'", name, "' is ", tensor.dtype, entry["shape"], " but has ",
                tensor.bytes.size(), " bytes");
  }
  return tensor;
}

}  // namespace

std::optional<int64_t> count_elements(const Shape& shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMostElements / count) return std::nullopt;
    empty = empty || size == 0;
    count *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : count;
}

int bits_of_dtype(std::string_view dtype) {
  static const std::map<std::string_view, int> kBits{
      {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
      {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
      {"I64", 64},        {"U64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

std::string SafetensorsHeader::lay_out() {
  Json header{{kMetadata, metadata}};
  int64_t offset = 0;
  for (Tensor& tensor : tensors) {
    const int64_t bytes = count_elements(tensor.shape).value() * bits_of_dtype(tensor.dtype) / 8;
    tensor.bytes = {offset, offset + bytes};
    if (header.contains(tensor.name)) fail("two tensors are called '", tensor.name, "'");
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {tensor.bytes.begin, tensor.bytes.end}}};
    offset += bytes;
  }
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const uint64_t length = text.size() - kLengthBytes;
  if (length > kLongestHeader) fail(tensors.size(), " tensors are too many for one file");
  std::memcpy(text.data(), &length, kLengthBytes);
  for (Tensor& tensor : tensors) tensor.bytes = tensor.bytes.shifted(std::ssize(text));
  return text;
}

std::string read_header_bytes(const File& file) {
  if (file.size() < kLengthBytes) refuse_file(file.path(), "it has only ", file.size(), " bytes");
  const std::string start = file.read({0, kLengthBytes});
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (start == "version ") refuse_file(file.path(), "it is a Git LFS pointer; run `git lfs pull`");
  if (start.starts_with("PK\3\4") && length > kLongestHeader) {
    refuse_file(file.path(), "it is a zip file such as torch.save writes; convert it first");
  }
  if (length > std::min<uint64_t>(kLongestHeader, file.size() - kLengthBytes)) {
    refuse_file(file.path(), "it declares a header of ", length, " bytes, but has ", file.size(),
                " in all, and the limit is ", kLongestHeader);
  }
  return file.read({0, kLengthBytes + static_cast<int64_t>(length)});
}

SafetensorsHeader parse_header(std::string_view bytes, int64_t file_bytes, const Path& path) {
  const Json json = parse_json(bytes.substr(kLengthBytes), "the header of " + path.string());
  if (!json.is_object()) refuse_file(path, "its header is not a JSON object");
  SafetensorsHeader header;
  for (const auto& [name, entry] : json.items()) {
    if (name != kMetadata) {
      header.tensors.push_back(read_tensor(name, entry, path));
    } else if (!entry.is_null()) {
      const auto is_text = [](const Json& value) { return value.is_string(); };
      if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
        refuse_file(path, "its metadata is not a map of strings");
      }
      header.metadata = entry;
    }
  }
  std::ranges::sort(header.tensors, {}, [](const auto& each) {
    return std::tie(each.bytes.begin, each.bytes.end, each.name);
  });
  const int64_t start = std::ssize(bytes);
  int64_t end = 0;
  for (SafetensorsHeader::Tensor& tensor : header.tensors) {
    if (tensor.bytes.begin != end) {
      refuse_file(path, "'", tensor.name, "' does not begin where the tensor before it ends");
    }
    end = tensor.bytes.end;
    if (end > file_bytes - start) refuse_file(path, "it is cut short, in '", tensor.name, "'");
    tensor.bytes = tensor.bytes.shifted(start);
  }
  if (start + end < file_bytes) {
    refuse_file(path, "it has ", file_bytes - start - end, " bytes after its last tensor");
  }
  return header;
}

}  // namespace aliquot
