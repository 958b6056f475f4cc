// Checkpointer's saving.
#include <set>

#include "init/deferred.h"
#include "internals/generators.h"
#include "internals/keys.h"
#include "io/json.h"
#include "memory/meter.h"
#include "memory/pooling.h"
#include "memory/resident.h"
#include "model/agreement.h"
#include "state_dict/base.h"
#include "state_dict/checkpointer.h"

namespace aliquot {
namespace {

constexpr const char* kNothingSaved = "nothing was saved: ";
constexpr const char* kWaitForSave = "the wait for a background save";

struct Destination {
  std::string name;
  std::string id;
  int64_t unix_time = 0;

  auto fields() { return std::tie(name, id, unix_time); }
};

struct KeyedType {
  std::string key;
  TensorType type;

  auto fields() { return std::tie(key, type); }
};

std::vector<KeyedType> keyed(const std::map<std::string, TensorType>& types) {
  return c10::fmap(types, [](const auto& each) { return KeyedType{each.first, each.second}; });
}

/// A copy, if the tensor's memory is not there to be read.
at::Tensor readable(const at::Tensor& tensor) {
  announce_unseen_read(tensor);
  if (!find_tag(tensor) && !is_deferred(tensor)) return tensor;
  const Intercepted by_operators;
  at::Tensor copy = tensor.detach().clone();
  make_real(copy);
  return copy;
}

Document readable(Document document) {
  for (NamedTensor& named : document.tensors) named.tensor = readable(named.tensor);
  return document;
}

/// Adds a fused optimizer's state for one parameter, in the form that torch's optimizers have.
void add_fused_state(Contents& contents, const ShardedModel& model, const std::string& key,
                     int parameter, FusedOptimizer::Progress progress, Algorithm algorithm) {
  if (progress.moments == 0) return;
  Json state{{"step", progress.step}};
  for (int i = 0; i < progress.moments; ++i) {
    const std::string name = moment_names(algorithm).at(i);
    state[name] = {{"$tensor", name}};
    contents.add_shards(concat(key, "/", name), model.shards(), moment_state_kind(i), parameter,
                        shard_order(model, parameter));
  }
  const LocalShard& shard = model.shards().local_shard(parameter);
  if (shard.first && model.rank() == shard.sources.front())
    contents.add_document(key, {state.dump()});
}

std::map<std::string, Shape> parameter_shapes_of(const std::vector<StateEntry>& entries) {
  std::map<std::string, Shape> shapes;
  for (const StateEntry& entry : entries) {
    if (entry.parameter) shapes[entry.key()] = entry.tensor.sizes().vec();
  }
  return shapes;
}

}  // namespace

std::vector<std::pair<std::string, at::Generator>> keyed_generators(const ShardedModel& model) {
  std::vector<std::pair<std::string, at::Generator>> found;
  for (const at::Generator& generator : generators_for(model.shards().store().device())) {
    const std::string name = "generator_" + c10::DeviceTypeName(generator.device().type(), true);
    found.emplace_back(keys::of_rank(model.rank(), name.c_str()), generator);
  }
  return found;
}

std::vector<StateEntry> Checkpointer::state_entries(const NamedTensors& named) const {
  model_.weights().require_shapes();
  const ParameterTable& table = model_.table();
  std::vector<StateEntry> ordered(table.size());
  for (StateEntry& entry : group_entries(named, table)) {
    (entry.parameter ? ordered[entry.index] : ordered.emplace_back()) = std::move(entry);
  }
  for (int i = 0; i < table.size(); ++i) {
    StateEntry& entry = ordered[i];
    if (entry.names.empty()) {
      entry = {{{model_.name(i)}, true}, table.tensors[i], i};
      entry.hidden = true;
    }
    entry.requires_grad = entry.tensor.requires_grad();
    entry.stepped = table.stepped[i];
    entry.keep_fp32 = table.kept_fp32[i];
    entry.packed = shards().layout().parameters()[i].format == Format::kOther &&
                   format_of(entry.tensor.scalar_type()) != Format::kOther;
  }
  return ordered;
}

Manifest Checkpointer::describe(const TrainingState& state,
                                const std::vector<StateEntry>& entries) const {
  Manifest manifest{"", 0, settings_.stage, settings_.precision};
  manifest.progress = optimizer_.clipper.progress();
  manifest.files.resize(model_.mesh()->world().size());
  manifest.model.assign(entries.begin(), entries.end());
  const auto names_in = [&](const GroupSpec& group) {
    return c10::fmap(model_.table().indices_of(group.parameters),
                     [&](int parameter) { return entries[parameter].names.front(); });
  };
  for (const OptimizerState& each : state.optimizers)
    manifest.optimizers.push_back({each.spec.name, c10::fmap(each.spec.groups, names_in)});
  return manifest;
}

Contents Checkpointer::collect(const TrainingState& state, const std::vector<StateEntry>& entries,
                               const Manifest::Base& base) {
  const ShardStore& store = shards().store();
  const int rank = model_.rank();
  Contents contents;
  for (const StateEntry& entry : entries) {
    if (base.tensors.contains(entry.key())) continue;
    if (entry.parameter) {
      contents.add_shards(entry.key(), shards(), StateKind::kWeights, entry.index,
                          shard_order(model_, entry.index),
                          entry.trainable() || store.layout().parameters()[entry.index].trainable);
    } else if (rank == 0) {
      contents.add_tensor(entry.key(), readable(entry.tensor));
    }
  }
  for (size_t number = 0; number < state.optimizers.size(); ++number) {
    const OptimizerState& optimizer = state.optimizers[number];
    if (rank == 0) contents.add_document(keys::settings(number), readable(optimizer.settings));
    size_t place = 0;
    for (const GroupSpec& group : optimizer.spec.groups) {
      for (const int index : model_.table().indices_of(group.parameters)) {
        const std::string key = keys::state(entries[index].names.front());
        const int owner = store.layout().unit_of(index).owner;
        if (!optimizer.spec.unfused_step) {
          add_fused_state(contents, model_, key, index, optimizer_.fused->progress(index),
                          group.settings.algorithm);
        } else if (shards().local_shard(index).first && optimizer_.unfused.owners().owns(index) &&
                   store.rank() == (owner >= 0 ? owner : index % store.layout().ranks())) {
          contents.add_document(key, readable(optimizer.states.at(place)));
        }
        ++place;
      }
    }
  }
  if (rank == 0) contents.add_document(keys::kModules, readable(state.modules));
  if (rank == 0) contents.add_document(keys::kHub, state.hub);
  contents.add_document(keys::of_rank(rank, "extra"), readable(state.extra));
  contents.add_document(keys::of_rank(rank, "random"), state.random);
  for (auto& [key, generator] : keyed_generators(model_))
    contents.add_tensor(key, generator.get_state());
  return contents;
}

void Checkpointer::collect_gradients(const TrainingState& state,
                                     const std::vector<StateEntry>& entries, Contents& contents) {
  Gradients& gradients = model_.gradients();
  std::set<int> unstepped;
  run_collectively(shards(), kSave, [&] {
    if (!state.optimizers.empty()) gradients.flush();
    for (const OptimizerState& optimizer : state.optimizers) {
      for (const int parameter : model_.table().indices_of(optimizer.spec)) {
        if (gradients.is_unstepped(parameter)) unstepped.insert(parameter);
      }
    }
  });
  for (auto& of_rank : shards().world_all_gather_object(kSave, unstepped)) unstepped.merge(of_rank);
  const Communicator& world = model_.mesh()->world();
  int turn = 0;
  for (const int parameter : unstepped) {
    const std::string& name = entries[parameter].names.front();
    const auto refuse = [&](const char* why) {
      fail(kNothingSaved, "the gradient of '", name, "' has not been stepped, and ", why,
           "; save after optimizer.step() or optimizer.zero_grad()");
    };
    if (const char* why = policy_.why_gradients_cannot_be_saved()) refuse(why);
    const at::Tensor whole = view_.full_grad(model_.name(parameter));
    if (!whole.defined()) continue;
    if (std::ranges::max(shards().world_all_gather_object(
            kSave, shards().reducer().sparse_dims(parameter))) > 0) {
      refuse("a sparse one cannot be saved");
    }
    if (turn++ % world.size() != world.rank()) continue;
    contents.add_tensor(keys::gradient(name), whole.cpu());
  }
}

Path Checkpointer::save(const Path& folder, const TrainingState& state,
                        const SaveOptions& options) {
  if (options.keep && *options.keep < 1) {
    fail<OptionError>("keep=", *options.keep, " is not at least 1; leave it unset to keep all");
  }
  if (folder.empty()) fail<OptionError>("the folder to save in is an empty string");
  bool background = options.background;
  if (saving_) {
    const Path earlier = saving_->claim().path().parent_path();
    if (const auto problem = end_saving(kWaitForSave)) {
      // This save is still written, and at once, so that a fault that lasts is raised.
      background = false;
      Saving::record_failure(earlier, *problem);
      if (model_.rank() == 0) notice(*problem);
    }
  }
  if (settings_.metered) Meter::release_cached_pages();
  Pooling::trim();
  std::vector<StateEntry> entries = state_entries(state.entries);
  model_.synchronize(kSave, {concat("keep=", options.keep ? concat(*options.keep) : "None"),
                             concat("background=", std::boolalpha, options.background),
                             concat("the model has ", entries.size(), " tensors"),
                             concat("there are ", state.optimizers.size(), " optimizers"),
                             concat("a base is ", state.base ? "" : "not ", "left out")});
  policy_.before_save();
  policy_.forget_passes();
  if (!model_.mesh()->is_flat()) {
    const std::string stepped(model_.table().stepped.begin(), model_.table().stepped.end());
    for (const std::string& of_rank : shards().world_all_gather_object(kSave, stepped)) {
      for (size_t i = 0; i < of_rank.size(); ++i) entries[i].stepped |= of_rank[i] != 0;
    }
  }
  Manifest manifest = describe(state, entries);
  if (state.base) manifest.base = find_base(model_, entries, *state.base);

  const int rank = model_.rank();
  // The process may change its directory while a background save runs.
  const Path absolute = std::filesystem::absolute(folder);
  Contents contents;
  std::optional<Claim> claim;
  const auto gather = [&] {
    if (!state.problem.empty()) fail(state.problem);
    contents = collect(state, entries, manifest.base);
  };
  run_collectively(shards(), kSave, gather, kNothingSaved);
  collect_gradients(state, entries, contents);
  const auto begin = [&] {
    if (background) contents.copy_aside(shards().store());
    if (rank != 0) return;
    claim.emplace(history_.claim(absolute, parameter_shapes_of(entries), options.keep.has_value()));
  };
  run_collectively(shards(), kSave, begin, kNothingSaved);
  const Destination own{claim ? claim->path().filename() : "", random_name(), std::time(nullptr)};
  const Destination destination = shards().world_all_gather_object(kSave, own).front();
  const auto join = [&] {
    if (rank != 0) claim.emplace(absolute / destination.name);
  };
  if (const auto problem = first_error(shards(), kSave, join)) {
    first_error(shards(), kSave, [&] { rank == 0 ? claim->abandon() : void(); });
    fail(kNothingSaved, *problem);
  }

  manifest.id = destination.id;
  manifest.unix_time = destination.unix_time;
  manifest.lineage = history_.extend(destination.id);
  manifest.tensors = contents.divided();
  if (!model_.mesh()->is_flat()) {
    const bool leader = shards().communicator().rank() == 0;
    const auto types = leader ? keyed(contents.divided()) : std::vector<KeyedType>();
    for (const auto& of_rank : shards().world_all_gather_object(kSave, types)) {
      for (const auto& [key, type] : of_rank) manifest.tensors.emplace(key, type);
    }
  }
  for (const auto& of_rank : shards().world_all_gather_object(kSave, keyed(contents.own()))) {
    for (const auto& [key, type] : of_rank) {
      if (!manifest.tensors.emplace(key, type).second) {
        fail("two tensors would be saved as '", key, "'");
      }
    }
  }
  saving_ = std::make_unique<Saving>(std::move(*claim), std::move(manifest), rank,
                                     Retention{options.keep, history_.own_runs()});
  saving_->write(std::move(contents), background);
  if (const auto problem = background ? std::nullopt : end_saving(kSave)) fail(*problem);
  if (settings_.metered) trim_heap();
  return folder / destination.name;
}

void Checkpointer::wait_for_save() {
  if (const auto problem = saving_ ? end_saving(kWaitForSave) : std::nullopt) fail(*problem);
}

std::optional<std::string> Checkpointer::end_saving(const std::string& call) {
  const std::unique_ptr<Saving> saving = std::move(saving_);
  const Path& path = saving->claim().path();
  const bool first = model_.rank() == 0;
  auto problem = first_error(shards(), call, [&] { saving->wait(); });
  if (!problem) problem = first_error(shards(), call, [&] { first ? saving->finish() : void(); });
  // From here on, the caller answers for this folder.
  Saving::excuse_failure(path.parent_path());
  if (!problem) return std::nullopt;
  first_error(shards(), call, [&] { first ? saving->claim().abandon() : void(); });
  return concat(path.string(),
                " was not saved, and earlier checkpoints are as they were: ", *problem);
}

}  // namespace aliquot
