#include "io/weight_files.h"

#include <set>

#include "base/error.h"
#include "io/json.h"

namespace aliquot {
namespace {

constexpr std::string_view kPlain = ".safetensors";
constexpr std::string_view kIndex = ".safetensors.index.json";
constexpr int64_t kLargestIndex = 64 * kMiB;

/// The file that Transformers or Diffusers would take, or else the only one there is.
Path choose_file(const Path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    // macOS leaves a "._" twin of each file on other file systems.
    const std::string name = entry.path().filename();
    if (!name.starts_with('.')) names.insert(name);
  }
  if (error) fail_on_path("read", folder, error.value());
  for (const char* stem : {"model", "diffusion_pytorch_model"}) {
    for (const std::string_view ending : {kPlain, kIndex}) {
      if (names.contains(concat(stem, ending))) return folder / concat(stem, ending);
    }
  }
  for (const std::string_view ending : {kIndex, kPlain}) {
    std::vector<std::string> found(names.begin(), names.end());
    std::erase_if(found, [&](const std::string& name) { return !name.ends_with(ending); });
    if (found.size() == 1) return folder / found.front();
    if (found.empty()) continue;
    fail(folder.string(), " has ", list_some(found), ", and no model", kIndex,
         " that joins them; name one file");
  }
  fail(folder.string(), " has no ", kPlain,
       " file and no checkpoint; pickled weights (.bin, .pt) must be converted first");
}

void add_file(WeightFiles& to, const Path& path) {
  const File file(path);
  for (auto& [name, dtype, shape, bytes] :
       parse_header(read_header_bytes(file), file.size(), path).tensors) {
    const auto [at, fresh] = to.tensors.insert({name, {name, dtype, shape, {{path, bytes}}}});
    if (fresh) continue;
    fail("'", name, "' is in both ", at->second.pieces[0].first.string(), " and ", path.string());
  }
}

void add_index(WeightFiles& to, const Path& path) {
  const Json index = parse_json(read_file(path, kLargestIndex), path.string());
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    fail(path.string(), " has no \"weight_map\" from tensors to files");
  }
  std::set<Path> files;
  for (const auto& [name, file] : index["weight_map"].items()) {
    const Path relative = file.is_string() ? file.get<std::string>() : "";
    if (relative.empty() || relative.is_absolute() ||
        std::find(relative.begin(), relative.end(), "..") != relative.end()) {
      fail(path.string(), " puts '", name, "' in ", file, ", which is not a file in its folder");
    }
    const Path whole = path.parent_path() / relative.lexically_normal();
    if (files.insert(whole).second) add_file(to, whole);
    if (to.tensors.contains(name)) continue;
    fail(path.string(), " puts '", name, "' in ", whole.string(), ", which does not have it");
  }
}

}  // namespace

void FileTensor::read(Range bytes, void* out) const {
  int64_t start = 0;
  for (const auto& [file, piece] : pieces) {
    if (const Range own = intersect(bytes, {start, start + piece.size()}); !own.empty()) {
      File(file).read(own.shifted(piece.begin - start),
                      static_cast<std::byte*>(out) + (own.begin - bytes.begin));
    }
    start += piece.size();
  }
  if (start < bytes.end) fail("the files have only ", start, " bytes of '", name, "'");
}

WeightFiles::WeightFiles(const Path& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error) && !error) {
    fail("there is no file or folder ", path.string(),
         "; for a model on a hub, pass the folder that huggingface_hub.snapshot_download gives");
  }
  const Path file = std::filesystem::is_directory(path, error) ? choose_file(path) : path;
  file.string().ends_with(kIndex) ? add_index(*this, file) : add_file(*this, file);
}

}  // namespace aliquot
