#include "checkpoint/merge.h"

#include "base/error.h"
#include "checkpoint/folder.h"
#include "checkpoint/tensor_file.h"
#include "config/config.h"
#include "io/json.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

/// What `save` noted for a folder that Transformers or PEFT opens.
struct Hub {
  std::string weights_file = "model.safetensors";
  std::map<std::string, std::string> configs = {};
  /// From the name in that file to the model's. Empty if the model is not theirs.
  std::map<std::string, std::string> names = {};
  bool adapter = false;
  /// For the file's header, which is where torchao keeps how its tensors are put together.
  std::map<std::string, std::string> metadata = {};
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hub, weights_file, configs, names, adapter)

Hub read_hub(Reader& reader) {
  const std::string text = reader.read_text(keys::kHub);
  if (text.empty()) return {};
  const std::string what = concat("the Hugging Face settings in ", reader.path().string());
  try {
    const Json json = parse_json(text, what);
    Hub hub = json.get<Hub>();
    hub.metadata = json.value("metadata", hub.metadata);
    const auto require_name = [&](const Path& name, const char* ending) {
      if (name != name.filename() || name.extension() != ending) fail(what, " name a wrong file");
    };
    require_name(hub.weights_file, ".safetensors");
    for (const auto& [name, config] : hub.configs) require_name(name, ".json");
    return hub;
  } catch (const Json::exception&) {
    fail(what, " are damaged");
  }
}

at::ScalarType merged_type(const Source& source, bool castable, bool keep_fp32,
                           const MergeOptions& options) {
  const at::ScalarType saved = scalar_type(source.type.dtype, source.name);
  if (!castable) return saved;
  const bool ordinary = format_of(saved) != Format::kOther || saved == at::kDouble;
  if (!options.dtype || !ordinary || keep_fp32) return exact_type(saved);
  return dtype_of(parse_precision("dtype", *options.dtype));
}

std::vector<Output> choose_outputs(Reader& reader, const Hub& hub, const MergeOptions& options) {
  std::multimap<std::string, std::string> renamed;
  for (const auto& [theirs, ours] : hub.names) renamed.emplace(ours, theirs);
  std::vector<Output> outputs;
  for (const Manifest::Entry& entry : reader.manifest().model) {
    if (entry.hidden || (options.trainable_only && !hub.adapter && !entry.trainable())) continue;
    Source source = source_of(reader, entry.key());
    if (!reader.is_in_base(entry.key())) {
      source.read = [&reader, read = source.read](Range range, void* out) {
        with_advice(reader.path(), [&] { read(range, out); });
      };
    }
    const bool castable = entry.parameter && !entry.packed;
    Output output{source, {}, merged_type(source, castable, entry.keep_fp32, options)};
    for (const std::string& name : entry.names) {
      if (hub.names.empty()) output.names.push_back(name);
      for (auto [at, end] = renamed.equal_range(name); at != end; ++at) {
        output.names.push_back(at->second);
      }
    }
    // Such as a base model's norms that were trained beside an adapter; PEFT loads them by name.
    if (output.names.empty() && entry.trainable()) output.names = {entry.names.front()};
    if (output.names.empty()) continue;
    if (output.type == at::kComplexDouble) {
      fail("'", entry.names.front(), "' is complex128, which a safetensors file cannot hold");
    }
    outputs.push_back(std::move(output));
  }
  return outputs;
}

/// Says how much it wrote.
std::string write_weights(std::vector<Output> outputs, Hub hub, const Path& path,
                          const OnProgress& progress) {
  size_t count = 0;
  for (const Output& output : outputs) count += output.names.size();
  hub.metadata["format"] = "pt";
  const int64_t bytes =
      write_tensor_file(std::move(outputs), std::move(hub.metadata), path, progress);
  return concat(count, " tensors, ", format_bytes(bytes));
}

/// Transformers takes the type to load in from the config, and from each config inside it.
void set_dtype(Json& config, const std::string& dtype, bool top) {
  if (!config.is_object()) return;
  if (top || config.contains("dtype")) config["dtype"] = dtype;
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  for (const auto& [name, value] : config.items()) {
    if (name.ends_with("config") || name.ends_with("coder")) set_dtype(value, dtype, false);
  }
}

void write_configs(const Hub& hub, const MergeOptions& options) {
  const std::map<std::string, std::string> names{
      {"fp32", "float32"}, {"bf16", "bfloat16"}, {"fp16", "float16"}};
  for (auto [name, text] : hub.configs) {
    if (name == "config.json") {
      Json config = parse_json(text, name);
      set_dtype(config, names.at(options.dtype.value_or("fp32")), true);
      text = config.dump(2) + "\n";
    }
    write_file(options.out / name, text);
  }
}

/// Whether `out` is to be a folder.
bool check_target(const Path& checkpoint, const Path& out) {
  namespace fs = std::filesystem;
  const bool folder = out.extension() != ".safetensors";
  for (const char* ending : {".pt", ".pth", ".bin", ".ckpt", ".safetensor", ".gguf", ".onnx"}) {
    if (out.extension() != ending || fs::is_directory(out)) continue;
    fail("cannot write ", out.string(), ": name a file that ends in .safetensors, or a folder");
  }
  if (fs::exists(out) && fs::is_directory(out) != folder) {
    fail("cannot write ", out.string(), ": it is ",
         folder ? "a file, and its name does not end in .safetensors" : "a folder");
  }
  if (!folder && out.filename().string().starts_with("rank-") &&
      !find_checkpoints(fs::absolute(out).parent_path()).empty()) {
    fail("cannot write ", out.string(), ": that name belongs to a checkpoint such as ",
         checkpoint.string());
  }
  return folder;
}

std::string write_merged(const Path& checkpoint, std::vector<Output> outputs, const Hub& hub,
                         const MergeOptions& options) {
  const Path& out = options.out;
  const bool folder = check_target(checkpoint, out);
  if (folder && options.trainable_only && !hub.adapter) {
    fail(
        "a folder of the trainable parameters alone would load with the others random; name a "
        "file that ends in .safetensors");
  }
  const Path other = out / (hub.adapter ? "config.json" : "adapter_config.json");
  if (folder && std::filesystem::exists(other)) {
    fail(other.string(),
         " would make from_pretrained mix a model and an adapter; use another folder");
  }
  if (outputs.empty())
    fail(checkpoint.string(), " has no ", options.trainable_only ? "trainable " : "", "tensors");
  const Path path = folder ? out / hub.weights_file : out;
  if (path.has_parent_path()) make_folder(path.parent_path());
  const std::string written = write_weights(std::move(outputs), hub, path, options.progress);
  write_configs(hub, options);
  return concat("Merged ", checkpoint.string(), " into ", path.string(), ": ", written, ".");
}

}  // namespace

std::string merge(const Path& folder, const MergeOptions& options) {
  if (options.dtype) parse_precision("dtype", *options.dtype);
  const Path checkpoint = newest_checkpoint(folder);
  const bool to_folder = check_target(checkpoint, options.out);
  std::optional<Reader> reader;
  Hub hub;
  with_advice(checkpoint, [&] {
    reader.emplace(checkpoint).check_headers();
    if (to_folder) hub = read_hub(*reader);
  });
  std::string report =
      write_merged(checkpoint, choose_outputs(*reader, hub, options), hub, options);
  if (hub.adapter) report += "\nThe folder is a PEFT adapter, to be loaded on its base model.";
  if (to_folder && hub.configs.empty()) {
    report += "\nThe model is not one of Transformers', so the folder has no config.json.";
  }
  if (reader->has(keys::kModules)) {
    report += "\nEntries of the state_dict that are not dense tensors were left out.";
  }
  return report;
}

std::string merge_external(const Path& checkpoint, const WeightFiles& files,
                           const std::set<std::string>& trainable,
                           const std::set<std::string>& frozen, const MergeOptions& options) {
  if (options.dtype) parse_precision("dtype", *options.dtype);
  std::vector<Output> outputs;
  for (const auto& [name, tensor] : files.tensors) {
    if (options.trainable_only && !trainable.contains(name)) continue;
    const Source source = source_of(tensor);
    const bool parameter = trainable.contains(name) || frozen.contains(name);
    outputs.push_back({source, {name}, merged_type(source, parameter, false, options)});
  }
  std::string report = write_merged(checkpoint, std::move(outputs), {}, options);
  if (is_directory(options.out) && !exists(options.out / "config.json"))
    report += "\nThe checkpoint has no config.json; copy the model's into the folder.";
  return report;
}

}  // namespace aliquot
