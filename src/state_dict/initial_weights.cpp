#include "state_dict/initial_weights.h"

#include "base/patterns.h"
#include "base/transformed.h"
#include "checkpoint/folder.h"
#include "checkpoint/parts.h"
#include "checkpoint/restore.h"
#include "params/weights.h"

namespace aliquot {
namespace {

using Names = std::set<std::string>;
using Sources = std::map<std::string, Source>;

/// The leading part, such as "transformer.", that most of `longer` have in front of one of
/// `shorter`. Empty if there is none, or two do equally well.
std::string likeliest_prefix(const Names& longer, const Names& shorter) {
  std::map<std::string, int> votes;
  for (const std::string& name : longer) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (shorter.contains(name.substr(dot + 1))) ++votes[name.substr(0, dot + 1)];
    }
  }
  std::string best;
  int most = 0;
  for (const auto& [prefix, count] : votes) {
    if (count >= most) best = count > most ? prefix : "";
    most = std::max(most, count);
  }
  return best;
}

/// From the model's names to the files'. A file may be of the model's base alone, or the reverse.
std::map<std::string, std::string> match_names(const WeightHints& hints, const Sources& files) {
  std::map<std::string, std::string> matches = hints.renamed;
  Names keys;
  Names names;
  for (const auto& [key, tensor] : files) keys.insert(key);
  for (const auto& [name, tensor] : hints.entries) names.insert(name);
  for (const auto& [name, key] : matches) keys.erase(key);
  for (const std::string& key : hints.spent) keys.erase(key);
  for (const std::string& name : names) {
    if (!matches.contains(name) && keys.erase(name) > 0) matches[name] = name;
  }
  std::erase_if(names, [&](const std::string& name) { return matches.contains(name); });

  const std::string in_file = matches.empty() ? likeliest_prefix(keys, names) : "";
  const std::string in_model = in_file.empty() ? likeliest_prefix(names, keys) : "";
  const auto under = matches.lower_bound(in_model);
  if (under != matches.end() && under->first.starts_with(in_model)) return matches;
  for (const std::string& name : names) {
    if (!name.starts_with(in_model)) continue;
    const std::string key = in_file + name.substr(in_model.size());
    if (keys.contains(key)) matches[name] = key;
  }
  return matches;
}

void require_equal(const Source& first, const Source& other, Range range) {
  const std::array<Scratch, 2> scratch;
  for (const Range chunk :
       (first.type.bytes() < other.type.bytes() ? other : first).chunks(range)) {
    const at::Tensor ours = first.chunk(chunk, scratch[0]);
    const at::Tensor theirs = other.chunk(chunk, scratch[1]).to(ours.dtype());
    if (ours.view(at::kByte).equal(theirs.view(at::kByte))) continue;
    fail("'", first.name, "' and '", other.name,
         "' are tied in the model, but differ in the file; untie them");
  }
}

}  // namespace

bool is_checkpoint(const Path& weights) {
  std::error_code error;
  if (!std::filesystem::is_directory(weights, error) || find_checkpoints(weights).empty())
    return false;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (!std::filesystem::exists(weights / name, error)) continue;
    fail<OptionError>(weights.string(), " has both checkpoints and ", name,
                      "; name that file, or one checkpoint");
  }
  return true;
}

WeightSources::WeightSources(const std::string& path, const std::optional<WeightFiles>& files) {
  if (files || !is_checkpoint(path)) {
    const WeightFiles opened = files ? *files : WeightFiles(path);
    for (const auto& [name, tensor] : opened.tensors) tensors[name] = source_of(tensor);
    return;
  }
  reader = std::make_shared<Reader>(newest_checkpoint(path));
  reader->check_headers();
  for (const Manifest::Entry& entry : reader->manifest().model) {
    for (const std::string& name : entry.names) {
      if (!entry.hidden) tensors[name] = source_of(*reader, entry.key());
    }
  }
}

InitialWeights::InitialWeights(const WeightHints& hints, const ParameterTable& table,
                               const std::string& path, const std::vector<std::string>& ignore) try
    : provided(table.size()), sources_(path, hints.files) {
  const Sources& files = sources_.tensors;
  if (const auto& reader = sources_.reader)
    fingerprint.push_back("weights is the checkpoint with the id " + reader->manifest().id);
  const auto matches = match_names(hints, files);
  std::vector<std::string> names = transformed(hints.entries, &NamedTensor::name);
  for (const auto& [key, source] : files) names.push_back(key);
  require_matches("weights_ignore", ignore, names);
  const auto ignored = [&](const std::string& name) {
    return std::ranges::any_of(ignore, [&](auto& pattern) { return lies_under(name, pattern); });
  };
  Misfits misfits;
  for (StateEntry& entry : group_entries(hints.entries, table)) {
    std::erase_if(entry.names, ignored);
    Found found{std::move(entry), {}};
    bool needed = false;
    for (const std::string& name : found.entry.names) {
      needed = needed || !hints.optional.contains(name);
      if (const auto made = hints.made.find(name); made != hints.made.end()) {
        const auto& [like, make] = made->second;
        misfits.compare(found.entry, {dtype_name(like.scalar_type(), name), like.sizes().vec()});
        found.sources.emplace_back([name, make = make] { return source_of(name, make()); });
      } else if (matches.contains(name)) {
        const Source& source = files.at(matches.at(name));
        misfits.compare(found.entry, source.type);
        found.sources.emplace_back([source] { return Source(source); });
      }
    }
    if (!found.sources.empty()) {
      if (found.entry.parameter) provided[found.entry.index] = true;
      found_.push_back(std::move(found));
    } else if (needed) {
      misfits.missing.push_back(found.entry.names.front());
    }
  }
  Names used = hints.spent;
  for (const auto& [name, key] : matches) used.insert(key);
  for (const auto& [key, tensor] : files) {
    if (!used.contains(key) && !ignored(key)) misfits.extra.push_back(key);
  }
  misfits.require_none(path + " does not fit the model:",
                       "\nName those that are meant to differ in weights_ignore=; the model's then "
                       "keep their own initialisation");
  for (int i = 0; i < table.size(); ++i) {
    if (!provided[i]) fingerprint.push_back(concat("weights lacks '", table.names[i].front(), "'"));
  }
} catch (const Error& error) {
  fail<OptionError>("weights: ", error.what());
}

void InitialWeights::read(Shards& shards) {
  ShardStore& store = shards.store();
  const Scratch scratch;
  for (Found& found : found_) {
    if (!found.entry.parameter) {
      found.value = found.sources.front()().whole();
      continue;
    }
    const int index = found.entry.index;
    const LocalShard& shard = shards.local_shard(index);
    if (!shard.held) continue;
    const Source source = part_of(found.sources.front()(), shard);
    for (size_t i = 1; i < found.sources.size(); ++i) {
      const Source other = part_of(found.sources[i](), shard);
      if (other.name == source.name) continue;
      for (const Range range : ranges_to_restore(store, index, {}, source)) {
        require_equal(source, other, range);
      }
    }
    const at::Tensor& tensor = found.entry.tensor;
    const Shape order =
        shard.is_whole() ? memory_order(prepared_meta(tensor, tensor.scalar_type())) : Shape();
    restore(store, StateKind::kWeights, index, order, source, scratch);
  }
}

void InitialWeights::write_buffers() const {
  for (const Found& found : found_) {
    if (found.value.defined()) write_buffer(found.entry.tensor, found.value);
  }
}

}  // namespace aliquot
