// Runtime's part in writing checkpoints.

#include "engine/save.h"

#include <cmath>

#include "checkpoint/history.h"
#include "checkpoint/preemption.h"
#include "engine/agreement.h"
#include "engine/scope.h"
#include "init/deferred.h"
#include "internals/generators.h"
#include "internals/nodes.h"
#include "io/json.h"

namespace aliquot {
namespace {

constexpr const char* kSave = "aliquot.save()";
constexpr const char* kNothingSaved = "nothing was saved: ";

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
  std::vector<KeyedType> list;
  list.reserve(types.size());
  for (const auto& [key, type] : types) list.push_back({key, type});
  return list;
}

/// A copy, if the tensor's memory is not there to be read.
at::Tensor readable(const at::Tensor& tensor) {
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

/// In the form that torch's own optimizers give it.
void add_native_state(Contents& contents, Shards& shards, const StateEntry& entry,
                      const Shape& order, NativeOptimizer::Progress progress, Algorithm algorithm) {
  if (progress.moments == 0) return;
  const std::string key = keys::state(entry.names.front());
  Json state{{"step", progress.step}};
  for (int i = 0; i < progress.moments; ++i) {
    const std::string name = moment_names(algorithm).at(i);
    state[name] = {{"$tensor", name}};
    contents.add_shards(concat(key, "/", name), shards, moment_plane(i), entry.index, order);
  }
  if (shards.mesh().world().rank() == shards.portion(entry.index).sources.front()) {
    contents.add_document(key, {state.dump()});
  }
}

std::map<std::string, Shape> parameter_shapes_of(const std::vector<StateEntry>& entries) {
  std::map<std::string, Shape> shapes;
  for (const StateEntry& entry : entries) {
    if (entry.parameter) shapes[entry.key()] = entry.tensor.sizes().vec();
  }
  return shapes;
}

}  // namespace

void refuse_nested_call(const std::string& call) {
  if (!EngineScope::is_open() && torch::autograd::get_current_graph_task_id() < 0) return;
  fail(call,
       " was called in the middle of a backward pass or of another of Aliquot's calls, where the "
       "state is half changed; call it between steps, and for a signal use save_if_preempted");
}

std::vector<int> agree_on_signals(Runtime& runtime, const std::vector<int>& signals) {
  const std::string call = "aliquot.save_if_preempted()";
  refuse_nested_call(call);
  const Stopwatch watch(runtime.binding().shards().times().wait);
  std::set<int> arrived;
  for (const std::vector<int>& of_rank : runtime.mesh()->meet(call, poll_signals(signals))) {
    arrived.insert(of_rank.begin(), of_rank.end());
  }
  return {arrived.begin(), arrived.end()};
}

SaveHistory& Runtime::save_history() {
  if (!save_history_) save_history_ = std::make_shared<SaveHistory>();
  return *save_history_;
}

std::vector<std::pair<std::string, at::Generator>> Runtime::generators() const {
  std::vector<std::pair<std::string, at::Generator>> found;
  for (const at::Generator& generator : generators_for(shards().store().device())) {
    const std::string name = "generator_" + c10::DeviceTypeName(generator.device().type(), true);
    found.emplace_back(keys::of_rank(mesh_->world().rank(), name.c_str()), generator);
  }
  return found;
}

std::vector<StateEntry> Runtime::state_entries(const NamedTensors& named) const {
  const Weights& weights = binding_->weights();
  std::vector<at::Tensor> parameters(weights.count());
  for (int i = 0; i < weights.count(); ++i) parameters[i] = weights.shown(i);
  std::vector<StateEntry> entries = group_entries(named, parameters);
  // Parameters come first, so that each one's place is its number.
  std::vector<StateEntry> ordered(parameters.size());
  for (StateEntry& entry : entries) {
    (entry.parameter ? ordered[entry.index] : ordered.emplace_back()) = std::move(entry);
  }
  for (int i = 0; i < weights.count(); ++i) {
    StateEntry& entry = ordered[i];
    if (entry.names.empty()) {
      entry = {{{shards().layout().parameters()[i].name}, true}, parameters[i], i};
      entry.hidden = true;
    }
    entry.requires_grad = entry.tensor.requires_grad();
    entry.stepped = stepped_[i];
    entry.keep_fp32 = kept_fp32_[i];
    entry.packed = shards().layout().parameters()[i].format == Format::kOther &&
                   format_of(entry.tensor.scalar_type()) != Format::kOther;
  }
  return ordered;
}

Manifest Runtime::describe(const TrainingState& state,
                           const std::vector<StateEntry>& entries) const {
  Manifest manifest{"", 0, options_.stage, options_.precision};
  manifest.progress = {history_.steps,
                       history_.skipped_steps,
                       skipped_in_a_row_,
                       std::ilogb(loss_scale_.value()),
                       loss_scale_.clean_steps(),
                       shared_verdict_.uses};
  manifest.files.resize(mesh_->world().size());
  manifest.model.assign(entries.begin(), entries.end());
  for (const OptimizerState& optimizer : state.optimizers) {
    auto& groups =
        manifest.optimizers.emplace_back(Manifest::Optimizer{optimizer.spec.name, {}}).groups;
    for (const GroupSpec& group : optimizer.spec.groups) {
      groups.emplace_back();
      for (const at::Tensor& tensor : group.parameters) {
        groups.back().push_back(entries[index_of(tensor)].names.front());
      }
    }
  }
  return manifest;
}

void Runtime::agree_on_stepped(std::vector<StateEntry>& entries) {
  const std::string own(stepped_.begin(), stepped_.end());
  for (const std::string& of_rank : shards().meet_all(kSave, own)) {
    for (size_t i = 0; i < of_rank.size(); ++i) entries[i].stepped |= of_rank[i] != 0;
  }
}

Contents Runtime::collect(const TrainingState& state, const std::vector<StateEntry>& entries) {
  const Store& store = shards().store();
  const int rank = mesh_->world().rank();
  Contents contents;
  for (const StateEntry& entry : entries) {
    if (entry.parameter) {
      contents.add_shards(entry.key(), shards(), Plane::kWeights, entry.index,
                          order_of(entry.index),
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
      for (const at::Tensor& tensor : group.parameters) {
        const int index = index_of(tensor);
        const int owner = store.layout().unit_of(index).owner;
        if (!optimizer.spec.foreign_step) {
          add_native_state(contents, shards(), entries[index], order_of(index),
                           native_->progress(index), group.settings.algorithm);
        } else if (shards().portion(index).first &&
                   store.rank() == (owner >= 0 ? owner : index % store.layout().ranks())) {
          contents.add_document(keys::state(entries[index].names.front()),
                                readable(optimizer.states.at(place)));
        }
        ++place;
      }
    }
  }
  if (rank == 0) contents.add_document(keys::kModules, readable(state.modules));
  if (rank == 0) contents.add_document(keys::kHub, state.hub);
  contents.add_document(keys::of_rank(rank, "extra"), readable(state.extra));
  contents.add_document(keys::of_rank(rank, "random"), state.random);
  for (auto& [key, generator] : generators()) contents.add_tensor(key, generator.get_state());
  return contents;
}

Path Runtime::save(const Path& folder, const TrainingState& state, const SaveOptions& options) {
  refuse_nested_call(kSave);
  const EngineScope scope;
  if (options.keep && *options.keep < 1) {
    fail<OptionError>("keep=", *options.keep, " is not at least 1; leave it unset to keep all");
  }
  if (folder.empty()) fail<OptionError>("the folder to save in is an empty string");
  bool background = options.background;
  if (saving_) {
    const Path earlier = saving_->claim().path().parent_path();
    if (const auto problem = end_saving("the wait for a background save")) {
      // This save is still written, and at once, so that a fault that lasts is raised.
      background = false;
      Saving::record_failure(earlier, *problem);
      if (mesh_->world().rank() == 0) notice(*problem);
    }
  }
  if (keeper_) Meter::release_spare_pages();
  Pooling::trim();
  std::vector<StateEntry> entries = state_entries(state.entries);
  meet(kSave, {concat("keep=", options.keep ? concat(*options.keep) : "None"),
               concat("background=", std::boolalpha, options.background),
               concat("the model has ", entries.size(), " tensors"),
               concat("there are ", state.optimizers.size(), " optimizers")});
  average_state(kSave);
  if (!mesh_->is_flat()) agree_on_stepped(entries);
  Manifest manifest = describe(state, entries);

  const int rank = mesh_->world().rank();
  // The process may change its directory while a background save runs.
  const Path absolute = std::filesystem::absolute(folder);
  Contents contents;
  std::optional<Claim> claim;
  const auto gather = [&] {
    if (!state.problem.empty()) fail(state.problem);
    contents = collect(state, entries);
  };
  together(shards(), kSave, gather, kNothingSaved);
  collect_gradients(state, entries, contents);
  const auto begin = [&] {
    if (background) contents.copy_aside(shards().store());
    if (rank != 0) return;
    claim.emplace(
        save_history().claim(absolute, parameter_shapes_of(entries), options.keep.has_value()));
  };
  together(shards(), kSave, begin, kNothingSaved);
  const Destination own{claim ? claim->path().filename() : "", random_name(), std::time(nullptr)};
  const Destination destination = shards().meet_all(kSave, own).front();
  const auto join = [&] {
    if (rank != 0) claim.emplace(absolute / destination.name);
  };
  if (const auto problem = first_problem(shards(), kSave, join)) {
    first_problem(shards(), kSave, [&] { rank == 0 ? claim->abandon() : void(); });
    fail(kNothingSaved, *problem);
  }

  manifest.id = destination.id;
  manifest.unix_time = destination.unix_time;
  manifest.lineage = save_history().extend(destination.id);
  manifest.tensors = contents.divided();
  if (!mesh_->is_flat()) {
    const bool leader = shards().channel().rank() == 0;
    const auto types = leader ? keyed(contents.divided()) : std::vector<KeyedType>();
    for (const auto& of_rank : shards().meet_all(kSave, types)) {
      for (const auto& [key, type] : of_rank) manifest.tensors.emplace(key, type);
    }
  }
  for (const auto& of_rank : shards().meet_all(kSave, keyed(contents.own()))) {
    for (const auto& [key, type] : of_rank) {
      if (!manifest.tensors.emplace(key, type).second) {
        fail("two tensors would be saved as '", key, "'");
      }
    }
  }
  saving_ = std::make_unique<Saving>(std::move(*claim), std::move(manifest), rank,
                                     Retention{options.keep, save_history().own_runs()});
  saving_->write(std::move(contents), background);
  if (!background) finish_saving(kSave);
  if (keeper_) trim_heap();
  return folder / destination.name;
}

void Runtime::wait_for_save() {
  const EngineScope scope;
  if (saving_) finish_saving("the wait for a background save");
}

std::optional<std::string> Runtime::end_saving(const std::string& call) {
  const std::unique_ptr<Saving> saving = std::move(saving_);
  const Path& path = saving->claim().path();
  const bool first = mesh_->world().rank() == 0;
  auto problem = first_problem(shards(), call, [&] { saving->wait(); });
  if (!problem) problem = first_problem(shards(), call, [&] { first ? saving->finish() : void(); });
  // From here on, the caller answers for this folder.
  Saving::excuse_failure(path.parent_path());
  if (!problem) return std::nullopt;
  first_problem(shards(), call, [&] { first ? saving->claim().abandon() : void(); });
  return concat(path.string(),
                " was not saved, and earlier checkpoints are as they were: ", *problem);
}

void Runtime::finish_saving(const std::string& call) {
  if (const auto problem = end_saving(call)) fail(*problem);
}

}  // namespace aliquot
