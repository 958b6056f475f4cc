// Checkpointer's loading. All that the ranks will read is checked before any of them
// changes anything, so a checkpoint that is refused costs nothing.
#include "checkpoint/folder.h"
#include "checkpoint/parts.h"
#include "checkpoint/restore.h"
#include "io/json.h"
#include "memory/meter.h"
#include "model/agreement.h"
#include "state_dict/base.h"
#include "state_dict/checkpointer.h"
#include "state_dict/matching.h"

namespace aliquot {
namespace {

/// Collective. Throws `problem` with the name of a checkpoint that all ranks find sound.
[[noreturn]] void refuse_damaged(Shards& shards, const Path& checkpoint,
                                 const std::string& problem) {
  const Communicator& world = shards.mesh().world();
  const auto names = c10::fmap(older_checkpoints(checkpoint),
                               [](const Path& path) { return path.filename().string(); });
  const auto older =
      c10::fmap(shards.world_all_gather_object(kLoad, names).front(),
                [&](const std::string& name) { return checkpoint.parent_path() / name; });
  fail(problem, advise_on_damage(older, [&](const Path& path) {
         const auto check = [&] { Reader(path).check_files(world.rank(), world.size()); };
         return !first_error(shards, kLoad, check);
       }));
}

/// Throws if the checkpoint has the weights alone, and names the one that `keep` has spared.
void refuse_weights_only(const Reader& reader) {
  if (!reader.manifest().optimizers.empty()) return;
  for (const Path& path : older_checkpoints(reader.path())) {
    const std::optional<Manifest> older = try_read_manifest(path);
    if (!older || older->optimizers.empty()) continue;
    if (!includes_run(reader.manifest().lineage, older->origin())) continue;
    fail(reader.path().string(), " was saved with no optimizer; name ", path.string(),
         " to resume from the newest that has one, or pass none to load the weights alone");
  }
}

/// State that lay in memory as its parameter did goes on doing so, as fused kernels assume.
void follow_memory_order(Document& state, const TensorType& saved, const Shape& order) {
  for (auto& [name, tensor] : state.tensors) {
    if (order != saved.order && tensor.sizes() == saved.shape &&
        memory_order(tensor) == saved.order) {
      tensor = source_of(name, tensor, order).whole();
    }
  }
}

/// Whether the checkpoint has `key`. Throws if it has, in another shape than its parameter's.
bool has_per_element(Reader& reader, const std::string& key, at::IntArrayRef shape) {
  if (!reader.has(key)) return false;
  if (reader.type(key).shape == shape) return true;
  fail("'", key, "' in ", reader.path().string(), " lacks its parameter's shape");
}

FusedOptimizer::Progress read_progress(Reader& reader, const std::string& key, Algorithm algorithm,
                                       at::IntArrayRef shape) {
  FusedOptimizer::Progress progress;
  for (const std::string& name : moment_names(algorithm)) {
    if (!has_per_element(reader, concat(key, "/", name), shape)) break;
    ++progress.moments;
  }
  if (progress.moments == 0) return progress;
  // An optimizer that ran its own step may have kept the count in a tensor, or not at all.
  const Json state = parse_json(reader.read_text(key), key);
  progress.step =
      state.contains("step") && state["step"].is_number() ? state["step"].get<int64_t>() : 1;
  if (reader.has(key + "/step")) {
    progress.step = source_of(reader, key + "/step").whole().item<int64_t>();
  }
  return progress;
}

/// One rank's part in one load: what it has read, and what it will read into its shards.
struct Loading {
  struct Fill {
    int parameter;
    StateKind state_kind;
    /// The local shard, named by its key.
    Source source;
  };

  void plan_fill(int parameter, StateKind state_kind, const std::string& key) {
    fills.push_back(
        {parameter, state_kind, part_of(source_of(reader, key), shards.local_shard(parameter))});
  }

  void read_optimizer(const OptimizerSpec& spec) {
    OptimizerState& read = result.optimizers.emplace_back();
    read.settings = read_document(reader, keys::settings(result.optimizers.size() - 1));
    for (const GroupSpec& group : spec.groups) {
      for (const int index : model.table().indices_of(group.parameters)) {
        const at::IntArrayRef shape = entries[index].tensor.sizes();
        const std::string key = keys::state(saved[index]->names.front());
        const std::string gradient = keys::gradient(saved[index]->names.front());
        if (has_per_element(reader, gradient, shape)) gradients[index] = gradient;
        if (spec.unfused_step) {
          const bool whole = spec.materialization == Materialization::kWhole;
          follow_memory_order(
              read.states.emplace_back(read_document(reader, key, whole || model.owns(index))),
              reader.type(saved[index]->key()), shard_order(model, index));
        } else if (shards.local_shard(index).held) {
          const Algorithm algorithm = group.settings.algorithm;
          progress[index] = read_progress(reader, key, algorithm, shape);
          for (int i = 0; i < progress[index].moments; ++i)
            plan_fill(index, moment_state_kind(i), concat(key, "/", moment_names(algorithm).at(i)));
        }
      }
    }
  }

  /// Throws if a parameter that the model does not hold already is not in the base's files either.
  void plan_base() {
    for (const StateEntry& entry : entries) {
      if (!entry.parameter || !shards.local_shard(entry.index).held) continue;
      const std::string key = saved[entry.index]->key();
      if (!reader.is_in_base(key) || holding.contains(entry.index)) continue;
      const Source source = source_of(reader, key);
      source.read({0, 0}, nullptr);
      fills.push_back(
          {entry.index, StateKind::kWeights, part_of(source, shards.local_shard(entry.index))});
    }
  }

  /// Reads all but the `fills` and the `gradients`, and checks those.
  void read_and_check() {
    for (const StateEntry& entry : entries) {
      if (!entry.parameter || !shards.local_shard(entry.index).held) continue;
      const std::string key = saved[entry.index]->key();
      if (!reader.is_in_base(key)) plan_fill(entry.index, StateKind::kWeights, key);
    }
    // What is a buffer now may have been a parameter then.
    const std::set<const Manifest::Entry*> buffers(saved.begin() + model.table().size(),
                                                   saved.end());
    for (const Manifest::Entry& entry : reader.manifest().model) {
      if (entry.parameter && !buffers.contains(&entry)) continue;
      const at::Tensor value = source_of(reader, entry.key()).whole();
      for (const std::string& name : entry.names) result.entries.push_back({name, value});
    }
    for (const OptimizerState& each : state.optimizers) read_optimizer(each.spec);
    if (resuming) {
      result.random = read_document(reader, keys::of_rank(world.rank(), "random"));
      for (const auto& [key, generator] : keyed_generators(model)) {
        if (reader.has(key)) generators.emplace_back(generator, source_of(reader, key).whole());
      }
    }
    result.modules = read_document(reader, keys::kModules);
    const bool own_extra = std::ssize(reader.manifest().files) == world.size() &&
                           reader.has(keys::of_rank(world.rank(), "extra"));
    result.extra = read_document(reader, keys::of_rank(own_extra ? world.rank() : 0, "extra"));

    std::vector<Slice> wanted;
    for (const auto& [parameter, state_kind, source] : fills) {
      if (reader.is_in_base(source.name)) continue;
      const Shape order = shard_order(model, parameter);
      const LocalShard& shard = shards.local_shard(parameter);
      for (const Range range : ranges_to_restore(store, parameter, order, source)) {
        const auto pieces = ranges_in_whole(shard, source.type.order, range);
        if (!pieces.empty()) wanted.push_back({source.name, {pieces[0].begin, pieces.back().end}});
      }
    }
    // What resuming does not read is checked too, so that a checkpoint that resumes is sound.
    for (const auto& [key, type] : reader.manifest().tensors) {
      const bool divided = key.starts_with("model/") || key.starts_with("state/");
      const int writer = key.starts_with("rank/") ? std::atoi(key.c_str() + 5) : 0;
      if (!resuming || divided || writer % world.size() != world.rank()) continue;
      wanted.push_back({key, {0, type.count()}});
    }
    reader.check(wanted);
  }

  void apply(ShardedOptimizer& optimizer) {
    std::map<std::string, at::Tensor> values;
    for (const auto& [name, value] : result.entries) values[name] = value;
    for (const StateEntry& entry : entries) {
      if (!entry.parameter) {
        const at::Tensor& value = values.at(entry.names.front());
        if (entry.tensor.sizes() == value.sizes()) write_buffer(entry.tensor, value);
        continue;
      }
      const Manifest::Entry& was = *saved[entry.index];
      model.weights().bump_version(entry.index);
      model.table().stepped[entry.index] = resuming && was.stepped;
      if (!shards.local_shard(entry.index).held) continue;
      // It may have been frozen when this job began, and trained when the last one ended.
      if (resuming && was.trainable() && reader.type(was.key()).element_bytes() > 2)
        store.ensure_low_bits(store.layout().parameters()[entry.index].unit);
    }
    const Scratch scratch;
    for (const auto& [parameter, steps] : progress) optimizer.fused->resume(parameter, steps);
    for (const auto& [parameter, state_kind, source] : fills)
      restore(store, state_kind, parameter, shard_order(model, parameter), source, scratch);
    shards.reducer().discard_residuals();
    if (resuming) optimizer.clipper.resume(reader.manifest());
    for (auto& [generator, value] : generators) {
      try {
        generator.set_state(value);
      } catch (const c10::Error& error) {
        notice(concat("this torch cannot take the saved random state, so random numbers will ",
                      "differ: ", error.what_without_backtrace()));
      }
    }
  }

  /// Collective. Replaces the optimizers' gradients with the checkpoint's, if it has any.
  void resume_gradients() {
    for (const OptimizerState& each : state.optimizers) {
      for (const int i : model.table().indices_of(each.spec))
        entries[i].tensor.mutable_grad().reset();
    }
    model.gradients().note_zero_grad();
    model.announce_cleared_gradients();
    if (gradients.empty()) return;
    // Every rank brings the whole, as the gradient is the mean over ranks.
    run_collectively(shards, kLoad, [&] {
      for (const auto& [parameter, key] : gradients) {
        if (!shards.local_shard(parameter).held) continue;
        model.gradients().resume(parameter, source_of(reader, key).whole().to(store.device()));
      }
      model.gradients().flush();
    });
  }

  ShardedModel& model;
  const TrainingState& state;
  Reader reader;
  std::vector<StateEntry> entries;
  Shards& shards = model.shards();
  ShardStore& store = shards.store();
  const Communicator& world = model.mesh()->world();
  bool resuming = !state.optimizers.empty();

  /// The checkpoint's entry for each of `entries`.
  std::vector<const Manifest::Entry*> saved = {};
  /// The parameters that have their values in the checkpoint's base already.
  std::set<int> holding = {};
  std::vector<Fill> fills = {};
  /// By parameter: the key of its gradient, if one was saved.
  std::map<int, std::string> gradients = {};
  std::map<int, FusedOptimizer::Progress> progress = {};
  std::vector<std::pair<at::Generator, at::Tensor>> generators = {};
  TrainingState result = {};
};

}  // namespace

std::optional<TrainingState> Checkpointer::load(const Path& folder, const TrainingState& state,
                                                bool missing_ok) {
  wait_for_save();
  if (settings_.metered) Meter::release_cached_pages();
  // Edits cannot be merged into a partial step, which is given up only for a good checkpoint.
  const bool partial_step = policy_.has_partial_step();
  const auto agree = [&](const std::vector<std::string>& fingerprint) {
    partial_step ? require_agreement(shards(), kLoad, fingerprint)
                 : model_.synchronize(kLoad, fingerprint);
  };
  std::vector<StateEntry> entries = state_entries(state.entries);
  agree({concat("missing_ok=", std::boolalpha, missing_ok),
         concat("there are ", state.optimizers.size(), " optimizers")});
  const bool resuming = !state.optimizers.empty();
  if (partial_step && !resuming)
    policy_.refuse_partial_step("aliquot.load() without the optimizer");

  const Communicator& world = model_.mesh()->world();
  // The checkpoint that rank 0 finds, relative to the folder; empty if there is none.
  std::string choice;
  const Path given = folder.has_filename() ? folder : folder.parent_path();
  run_collectively(shards(), kLoad, [&] {
    if (world.rank() != 0) return;
    history_.acknowledge(checkpoint_number(given) > 0 ? folder_of(given) : given);
    if (missing_ok && find_checkpoints(given).empty()) return;
    const Path newest = resuming ? history_.choose(given) : newest_checkpoint(given);
    choice = newest == given ? "." : newest.filename();
  });
  choice = shards().world_all_gather_object(kLoad, choice).front();
  if (choice.empty()) {
    // On every rank, since one may see checkpoints that rank 0's host has not mounted.
    run_collectively(shards(), kLoad, [&] { require_fresh_folder(given); });
    return std::nullopt;
  }
  const Path checkpoint = choice == "." ? given : given / choice;
  const auto checking = [&](const std::function<void()>& body) {
    if (const auto problem = first_error(shards(), kLoad, body)) {
      refuse_damaged(shards(), checkpoint, *problem);
    }
  };

  std::optional<Loading> loading;
  checking([&] {
    loading.emplace(Loading{model_, state, Reader(checkpoint, world.rank()), std::move(entries)});
    loading->reader.check_headers(world.rank(), world.size());
  });
  agree({concat("the checkpoint has the id ", loading->reader.manifest().id)});
  run_collectively(shards(), kLoad, [&] {
    loading->saved = match_model(loading->reader, loading->entries, state.open);
    if (!resuming) return;
    // Under the names that they were saved by, which differ if ties do.
    std::vector<StateEntry> renamed = loading->entries;
    for (size_t i = 0; i < renamed.size(); ++i) renamed[i].names = loading->saved[i]->names;
    refuse_weights_only(loading->reader);
    match_optimizers(loading->reader, describe(state, renamed).optimizers);
  });
  loading->holding = holding_base(model_, loading->saved, loading->reader.manifest().base);
  run_collectively(shards(), kLoad, [&] { loading->plan_base(); });
  checking([&] { loading->read_and_check(); });
  if (state.review) run_collectively(shards(), kLoad, [&] { state.review(loading->result); });

  // A pipeline trains only through train_step, which begins by clearing them.
  if (model_.mesh()->grid().pipeline_ranks() > 1) loading->gradients.clear();
  if (resuming) policy_.before_resume(checkpoint, !loading->gradients.empty());
  policy_.forget_passes();
  const auto problem = first_error(shards(), kLoad, [&] { loading->apply(optimizer_); });
  share_restored_weights(shards());
  shards().barrier(kLoad);
  const std::vector<int> all = model_.table().indices_of(model_.table().tensors);
  model_.weights().refresh(all);
  for (const int parameter : loading->holding) model_.weights().set_changed(parameter, false);
  model_.params().buffer_backup().reset();
  if (problem) fail("the model is now partly loaded, and must be loaded again: ", *problem);
  if (resuming) loading->resume_gradients();
  // A model that leaves a checkpoint's optimizer state behind does not replace that checkpoint.
  const Manifest& manifest = loading->reader.manifest();
  if (resuming || manifest.optimizers.empty()) history_.resume(manifest);
  return std::move(loading->result);
}

}  // namespace aliquot
