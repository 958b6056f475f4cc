// `aliquot verify`.
#include <ctime>
#include <iomanip>

#include "base/error.h"
#include "base/transformed.h"
#include "checkpoint/folder.h"
#include "checkpoint/reader.h"
#include "io/json.h"

namespace aliquot {
namespace {

std::string describe_model(const Manifest& manifest) {
  int64_t elements = 0;
  int64_t trainable = 0;
  int64_t parameters = 0;
  int64_t tied = 0;
  for (const Manifest::Entry& entry : manifest.model) {
    if (!entry.parameter) continue;
    const int64_t count = manifest.type(entry.key()).count();
    elements += count;
    trainable += entry.trainable() ? count : 0;
    tied += entry.names.size() > 1 ? 1 : 0;
    ++parameters;
  }
  return concat(elements, " parameters (", trainable, " trainable) in ", parameters, " tensors (",
                tied, " tied); ", std::ssize(manifest.model) - parameters, " buffers");
}

std::string describe_base(const Manifest::Base& base) {
  if (base.tensors.empty()) return "";
  return concat("\n  base:      ", base.tensors.size(), " frozen tensors are left out",
                base.path.empty() ? "" : ", and are those of " + base.path + " (not checked)");
}

std::string describe_extra(Reader& reader) {
  const std::string text = reader.read_text(keys::of_rank(0, "extra"));
  if (text.empty()) return "none";
  std::vector<std::string> names;
  try {
    const Json extra = parse_json(text, "extra");
    for (const auto& [name, value] : extra.items()) {
      if (name.starts_with('$')) continue;
      names.push_back(value.is_number() ? concat(name, "=", value) : name);
    }
  } catch (const Error&) {
    // Python reads what is past this reader's limits.
  }
  return names.empty() ? format_bytes(std::ssize(text)) : list_some(names);
}

std::string describe(Reader& reader) {
  const Manifest& manifest = reader.manifest();
  const std::time_t time = manifest.unix_time;
  std::tm when{};
  ::gmtime_r(&time, &when);
  int64_t bytes = 0;
  for (const Manifest::RankFile& file : manifest.files) bytes += file.bytes;
  const auto optimizers = transformed(manifest.optimizers, &Manifest::Optimizer::name);
  const auto older = transformed(older_checkpoints(reader.path()),
                                 [](const Path& path) { return path.filename().string(); });

  return concat(reader.path().string(), " is sound.",  //
                "\n  saved:     ", std::put_time(&when, "%F %T UTC"), ", in format ",
                manifest.format(), ", ",
                format_bytes(bytes),  //
                "\n  job:       ranks: ", manifest.files.size(), ", stage ", manifest.stage, ", ",
                manifest.precision, ", after ", manifest.progress.steps, " steps",          //
                "\n  model:     ", describe_model(manifest), describe_base(manifest.base),  //
                "\n  optimizer: ", optimizers.empty() ? "none" : list_some(optimizers),     //
                "\n  extra:     ", describe_extra(reader),                                  //
                "\n  older:     ", older.empty() ? "none" : list_some(older) + " (not checked)");
}

}  // namespace

std::string verify(const Path& folder, const OnProgress& progress) {
  const Path checkpoint = newest_checkpoint(folder);
  std::string report;
  with_advice(checkpoint, [&] {
    Reader reader(checkpoint);
    reader.check_files(0, 1, progress);
    report = describe(reader);
  });
  return report;
}

}  // namespace aliquot
