#include "state_dict/external.h"

#include <cmath>

#include "checkpoint/parts.h"
#include "checkpoint/restore.h"
#include "model/agreement.h"
#include "state_dict/checkpointer.h"

namespace aliquot {
namespace {

/// Null if the files have the entry under none of its names.
const FileTensor* find_saved(const WeightFiles& files, const StateEntry& entry) {
  for (const std::string& name : entry.names) {
    if (const auto found = files.tensors.find(name); found != files.tensors.end())
      return &found->second;
  }
  return nullptr;
}

bool are_same_bytes(const FileTensor& one, const FileTensor& other) {
  return std::ranges::equal(one.pieces, other.pieces, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.begin == b.second.begin && a.second.end == b.second.end;
  });
}

void fill(ShardedModel& model, StateKind state_kind, int parameter, const FileTensor& saved,
          const Scratch& scratch) {
  Shards& shards = model.shards();
  restore(shards.store(), state_kind, parameter, shard_order(model, parameter),
          part_of(source_of(saved), shards.local_shard(parameter)), scratch);
}

void restore_model(ShardedModel& model, const ExternalCheckpoint& checkpoint) {
  std::set<int> trained;
  for (const auto& each : checkpoint.trained)
    trained.insert(model.table().index_of(each.parameter));
  ShardStore& store = model.shards().store();
  const Scratch scratch;
  for (const StateEntry& entry : group_entries(checkpoint.entries, model.table())) {
    const FileTensor* saved = find_saved(checkpoint.weights, entry);
    if (saved == nullptr) continue;
    if (!entry.parameter) {
      if (entry.tensor.sizes() == saved->shape)
        write_buffer(entry.tensor, source_of(*saved).whole());
      continue;
    }
    model.weights().bump_version(entry.index);
    model.table().stepped[entry.index] = trained.contains(entry.index) && checkpoint.steps > 0;
    if (!model.shards().local_shard(entry.index).held) continue;
    // It may be frozen now, and have been trained then.
    if (trained.contains(entry.index) && source_of(*saved).type.element_bytes() > 2)
      store.ensure_low_bits(store.layout().parameters()[entry.index].unit);
    fill(model, StateKind::kWeights, entry.index, *saved, scratch);
  }
}

void restore_moments(ShardedModel& model, FusedOptimizer& fused,
                     const ExternalCheckpoint& checkpoint) {
  const auto held = [&](int parameter) { return model.shards().local_shard(parameter).held; };
  std::map<int, FusedOptimizer::Progress> progress;
  for (const int parameter : model.table().indices_of(*checkpoint.optimizer)) progress[parameter];
  for (const auto& [tensor, step, moments] : checkpoint.trained)
    progress[model.table().index_of(tensor)] = {step, static_cast<int>(moments.size())};
  for (const auto& [parameter, counts] : progress) {
    if (held(parameter)) fused.resume(parameter, counts);
  }
  const Scratch scratch;
  for (const auto& [tensor, step, moments] : checkpoint.trained) {
    const int parameter = model.table().index_of(tensor);
    for (int i = 0; held(parameter) && i < std::ssize(moments); ++i)
      fill(model, moment_state_kind(i), parameter, moments[i], scratch);
  }
}

void restore_counts(GradientClipper& clipper, const ExternalCheckpoint& checkpoint) {
  Manifest manifest{"", 0, 0, checkpoint.loss_scale ? "fp16" : ""};
  manifest.progress = {.steps = checkpoint.steps,
                       .skipped_steps = checkpoint.skipped_steps,
                       .loss_scale_log2 = std::ilogb(checkpoint.loss_scale.value_or(1)),
                       .clean_steps = checkpoint.clean_steps};
  clipper.resume(manifest);
}

void clear_gradients(ShardedModel& model, const OptimizerSpec& optimizer) {
  for (const int i : model.table().indices_of(optimizer))
    model.table().tensors[i].mutable_grad().reset();
  model.gradients().note_zero_grad();
  model.announce_cleared_gradients();
}

}  // namespace

void require_fit(const ShardedModel& model, const ExternalCheckpoint& checkpoint,
                 const std::set<std::string>& optional, const std::set<std::string>& open) {
  const std::map<std::string, FileTensor>& files = checkpoint.weights.tensors;
  std::set<std::string> known = open;
  Misfits misfits;
  for (const StateEntry& entry : group_entries(checkpoint.entries, model.table())) {
    known.insert(entry.names.begin(), entry.names.end());
    const std::string& first = entry.names.front();
    const FileTensor* saved = find_saved(checkpoint.weights, entry);
    if (saved == nullptr) {
      if (!optional.contains(first)) misfits.missing.push_back(first);
      continue;
    }
    if (!open.contains(first)) misfits.compare(entry, source_of(*saved).type);
    for (const std::string& name : entry.names) {
      if (!entry.parameter || !files.contains(name) || are_same_bytes(*saved, files.at(name)))
        continue;
      misfits.misshapen.push_back(
          concat(name, " (tied to ", saved->name, " in the model, and not in the file)"));
    }
  }
  for (const auto& [name, tensor] : files) {
    if (!known.contains(name)) misfits.extra.push_back(name);
  }
  misfits.require_none(checkpoint.path + " is of another model:");
}

void load_external(ShardedModel& model, ShardedOptimizer& optimizer, StepPolicy& policy,
                   const ExternalCheckpoint& checkpoint) {
  Shards& shards = model.shards();
  model.weights().require_shapes();
  const bool resuming = checkpoint.optimizer.has_value();
  // Edits cannot be merged into a partial step, which is given up only for a good checkpoint.
  const bool partial_step = policy.has_partial_step();
  const std::vector<std::string> call = {
      concat("it loads another library's checkpoint, with ", resuming ? "an" : "no", " optimizer")};
  partial_step ? require_agreement(shards, kLoad, call) : model.synchronize(kLoad, call);
  if (partial_step && !resuming) policy.refuse_partial_step("aliquot.load() without the optimizer");
  run_collectively(shards, kLoad, [&] {
    if (!checkpoint.problem.empty()) fail(checkpoint.problem);
  });
  require_agreement(shards, kLoad,
                    {concat("the checkpoint has ", checkpoint.weights.tensors.size(),
                            " tensors, and is of step ", checkpoint.steps)});

  if (resuming) policy.before_resume(checkpoint.path, false);
  const auto problem = first_error(shards, kLoad, [&] {
    restore_model(model, checkpoint);
    shards.reducer().discard_residuals();
    if (!resuming) return;
    if (!checkpoint.optimizer->unfused_step) restore_moments(model, *optimizer.fused, checkpoint);
    restore_counts(optimizer.clipper, checkpoint);
  });
  share_restored_weights(shards);
  shards.barrier(kLoad);
  model.weights().refresh(model.table().indices_of(model.table().tensors));
  model.params().buffer_backup().reset();
  if (problem) fail("the model is now partly loaded, and must be loaded again: ", *problem);
  if (resuming) clear_gradients(model, *checkpoint.optimizer);
}

}  // namespace aliquot
