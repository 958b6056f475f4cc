#include "checkpoint/manifest.h"

#include <numeric>
#include <set>

#include "base/error.h"
#include "io/checksum.h"
#include "io/json.h"

namespace aliquot {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorType, dtype, shape, order)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SaveRun, id, saves)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::RankFile, bytes, header_checksum)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Manifest::Entry, names, parameter, requires_grad,
                                                stepped, keep_fp32, hidden, packed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Optimizer, name, groups)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Manifest::Progress, steps, skipped_steps,
                                                skipped_in_a_row, loss_scale_log2, clean_steps,
                                                shared_steps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Base::Tensor, type, checksum, bf16_checksum, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Base, path, tensors)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, id, unix_time, stage, precision, progress, files,
                                   model, optimizers, tensors)

namespace {

constexpr int64_t kLargestManifest = 100 * kMiB;
constexpr int64_t kLargestNumber = int64_t{1} << 56;

/// The checksum is of the values, so it needs numbers that have only one spelling.
bool has_only_whole_numbers(const Json& json) {
  if (json.is_structured()) return std::all_of(json.begin(), json.end(), has_only_whole_numbers);
  if (!json.is_number()) return true;
  return json.is_number_integer() && std::abs(json.get<double>()) < kLargestNumber;
}

bool is_possible(const TensorType& type) {
  return type.element_bytes() > 0 && count_elements(type.shape) &&
         (type.order.empty() ||
          std::ranges::is_permutation(type.order, plain_order(type.shape.size())));
}

/// Empty if there is none.
std::string find_contradiction(const Manifest& manifest) {
  constexpr size_t kMostDimensions = 64;
  if (manifest.files.empty()) return "it lists no files";
  int64_t unclaimed = 0;
  for (const Manifest::RankFile& file : manifest.files) {
    if (file.bytes < 0 || (unclaimed += file.bytes) > kLargestNumber)
      return "a file's size is wrong";
  }
  for (const auto& [key, type] : manifest.tensors) {
    if (type.shape.size() > kMostDimensions || !is_possible(type)) {
      return concat("'", key, "' has an impossible type or shape");
    }
    if ((unclaimed -= type.bytes()) < 0)
      return concat("its files are too small to hold '", key, "'");
  }
  for (const auto& [key, tensor] : manifest.base.tensors) {
    if (tensor.type.shape.size() > kMostDimensions || !is_possible(tensor.type) ||
        manifest.tensors.contains(key) || !key.starts_with("model/")) {
      return concat("'", key, "' cannot be in its base");
    }
  }
  std::set<std::string> names;
  for (const Manifest::Entry& entry : manifest.model) {
    if (entry.names.empty() ||
        (!manifest.tensors.contains(entry.key()) && !manifest.base.tensors.contains(entry.key()))) {
      return "the model has an entry with no tensor";
    }
    for (const std::string& name : entry.names) {
      if (!names.insert(name).second) return concat("the model has '", name, "' twice");
    }
  }
  return "";
}

}  // namespace

Shape plain_order(size_t dimensions) {
  Shape order(dimensions);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

bool includes_run(const Lineage& lineage, const SaveRun& run) {
  return std::ranges::any_of(
      lineage, [&](const SaveRun& own) { return own.id == run.id && own.saves >= run.saves; });
}

std::map<std::string, Shape> Manifest::parameter_shapes() const {
  std::map<std::string, Shape> shapes;
  for (const Entry& entry : model) {
    if (entry.parameter) shapes[entry.key()] = type(entry.key()).shape;
  }
  return shapes;
}

std::string format_manifest(const Manifest& manifest) {
  Json json = manifest;
  json["lineage"] = manifest.lineage;
  if (manifest.format() > 1) json["base"] = manifest.base;
  json["aliquot_format"] = manifest.format();
  json["checksum"] = to_hex(checksum(json.dump()));
  // A line for each member of the long lists, which is as readable as indenting and far smaller.
  std::string text;
  for (const auto& [name, value] : json.items()) {
    std::string lines;
    const bool spread = value.is_structured() && !value.empty();
    for (const auto& [key, item] : value.items()) {
      if (!spread) break;
      lines += concat(lines.empty() ? "\n  " : ",\n  ",
                      value.is_object() ? Json(key).dump() + ": " : "", item);
    }
    const char* brackets = value.is_object() ? "{}" : "[]";
    text += concat(text.empty() ? "{\n " : ",\n ", Json(name), ": ",
                   spread ? concat(brackets[0], lines, "\n ", brackets[1]) : value.dump());
  }
  return text + "\n}\n";
}

Manifest parse_manifest(std::string_view text, const Path& path) {
  Json json = parse_json(text, path.string());
  if (!json.contains("aliquot_format") || !json["aliquot_format"].is_number_unsigned()) {
    fail(path.string(), " is not the manifest of an Aliquot checkpoint");
  }
  if (json["aliquot_format"] < 1 || json["aliquot_format"] > kFormat) {
    fail(path.string(), " is in checkpoint format ", json["aliquot_format"],
         ", and this version of Aliquot reads formats up to ", kFormat, "; upgrade Aliquot");
  }
  const Json declared = json["checksum"];
  json.erase("checksum");
  if (!has_only_whole_numbers(json) || declared != to_hex(checksum(json.dump()))) {
    fail(path.string(), " is damaged: it does not match its checksum");
  }
  try {
    auto manifest = json.get<Manifest>();
    manifest.lineage = json.value("lineage", Lineage());
    manifest.base = json.value("base", Manifest::Base());
    const std::string contradiction = find_contradiction(manifest);
    if (!contradiction.empty()) fail(path.string(), " is damaged: ", contradiction);
    return manifest;
  } catch (const Json::exception& error) {
    fail(path.string(), " is damaged: ", error.what());
  }
}

Manifest read_manifest(const Path& checkpoint) {
  const Path path = checkpoint / kManifestName;
  return parse_manifest(read_file(path, kLargestManifest), path);
}

std::optional<Manifest> try_read_manifest(const Path& checkpoint) {
  try {
    return read_manifest(checkpoint);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace aliquot
