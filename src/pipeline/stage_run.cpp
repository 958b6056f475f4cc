// A stage's run: which operators it skips, which it runs, and where it ends.
#include "pipeline/stage_run.h"

#include <ATen/autocast_mode.h>

#include "dispatch/pass_context.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

[[noreturn]] void refuse_other_way(int stage, const std::string& instead) {
  refuse_to_split(
      "here it ", instead, " as it did not on the rank of stage ", stage,
      ". Every stage runs loss_fn from its start, so that must do the same each time for "
      "one micro-batch: it may not draw Python's or NumPy's random numbers, count its own "
      "calls, or read what a later stage writes. One seed on all ranks may mend the first");
}

/// Gives a function that restores the modes which a program may set and later restore without a
/// `with` block. A program that is unwound early never does so itself.
auto remember_modes(const Weights& weights) {
  std::vector<bool> trained(weights.count());
  for (int i = 0; i < weights.count(); ++i) trained[i] = weights.user_tensor(i).requires_grad();
  return [&weights, trained, autograd = c10::AutogradState::get_tls_state(), keys = local_keys()] {
    c10::AutogradState::set_tls_state(autograd);
    set_local_keys(keys);
    for (int i = 0; i < weights.count(); ++i) {
      const at::Tensor& weight = weights.user_tensor(i);
      if (weight.requires_grad() != trained[i]) weight.set_requires_grad(trained[i]);
    }
  };
}

}  // namespace

StageRun::StageRun(const Setting& setting, OperatorLog operator_log, const LossProgram& program)
    : Layer(Place::kPipelineStage),
      setting_(setting),
      program_(program),
      last_(setting.stage + 1 == setting.plan.stages()) {
  std::erase_if(setting.storage_records, [](const auto& entry) { return entry.first.expired(); });
  result_.operator_log = std::move(operator_log);
  result_.operator_log.emplace_back();
  result_.arrivals = bases_.arrivals();
}

StageResult StageRun::run(const Setting& setting, OperatorLog operator_log,
                          const LossProgram& program) {
  // A cast that autocast has kept would have the history of another micro-batch.
  at::autocast::clear_cache();
  const auto restore_modes = remember_modes(setting.params.weights());
  StageRun run(setting, std::move(operator_log), program);
  try {
    const Loss loss = [&] {
      const PassScope staged(static_cast<Layer&>(run));
      run.clone_forwarded_weights();
      return program.run();
    }();
    if (run.phase_ != Phase::kEnded) run.finish(loss);
  } catch (const std::exception& error) {
    if (run.phase_ != Phase::kEnded ||
        std::string_view(error.what()).find(kCannotSplit) != std::string_view::npos)
      throw;
  } catch (...) {
    if (run.phase_ != Phase::kEnded) throw;
  }
  if (!run.last_) restore_modes();
  return std::move(run.result_);
}

void StageRun::run(Call& call, const Next& next) {
  const HiddenFrom engines_own(place());
  std::optional<ProgramCall> called(call);
  const bool borrows = !called->dataless && !forwarded_.empty() && use_forwarded_weights(call);
  if (borrows) called.emplace(call);
  for_each_tensor(call.arguments(),
                  [&](size_t, const at::Tensor& tensor) { bases_.remember_history(tensor); });
  if (!is_staged(*called)) {
    run_everywhere(call, next, *called);
  } else if (const OperatorRecord* record = next_record()) {
    skip(call, *called, *record);
  } else if (phase_ == Phase::kEnded || ends_before(*called)) {
    if (phase_ != Phase::kEnded) end_stage();
    program_.leave();
  } else if (borrows && setting_.stage > 0 && current_region() != 0) {
    refuse_to_split(
        "under an asynchronous schedule, a later stage cannot use a tied weight inside a "
        "checkpointed function or a custom Function");
  } else {
    run_own(call, next, *called);
  }
  number_views(call);
}

void StageRun::clone_forwarded_weights() {
  std::map<int, at::Tensor> copies;
  for (const int parameter : setting_.plan.forwarded) {
    copies[parameter] = setting_.params.weights().user_tensor(parameter).clone();
    const HiddenFrom engines_own(place());
    make_whole(copies[parameter]);
  }
  forwarded_ = std::move(copies);
}

bool StageRun::use_forwarded_weights(Call& call) {
  bool used = false;
  call.replace_operands([&](const Operand& operand) {
    const at::Tensor& tensor = operand.tensor;
    const auto found = forwarded_.find(parameter_of(tensor));
    if (found == forwarded_.end()) return tensor;
    used = true;
    if (operand.usage >= Usage::kUpdate)
      refuse_to_split("it writes a weight that several stages use");
    at::Tensor forwarded = tensor.requires_grad() ? found->second : found->second.detach();
    if (geometry_of(forwarded) == geometry_of(tensor)) return forwarded;
    return forwarded.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  });
  return used;
}

int StageRun::parameter_of(const at::Tensor& tensor) const {
  const std::optional<Tag> tag = find_tag(tensor);
  const std::shared_ptr<ShardedParams> owner = tag && !tag->gradient ? tag->owner.lock() : nullptr;
  if (owner.get() == &setting_.params) return tag->parameter;
  if (owner && owner->traits().trained && is_recorded(tensor)) {
    refuse_to_split(
        "it uses the weights of another prepared model, whose gradients only some "
        "stages would make; prepare both in one ModuleList, or use that one under no_grad");
  }
  return -1;
}

bool StageRun::is_in_batch(const at::Tensor& tensor) const {
  return std::ranges::any_of(setting_.data, [&](const at::Tensor& each) {
    return storage_id(each) == storage_id(tensor);
  });
}

bool StageRun::is_staged(const ProgramCall& called) {
  bool staged = called.generator.has_value();
  for (const auto& [tensor, written] : called.operands) {
    // State that outlasts the run must have one owner. Each rank may write its own batch, unless it
    // runs the program once for each of several stages.
    const bool lasting = written && !common_.contains(tensor) && (reruns() || !is_in_batch(tensor));
    staged = parameter_of(tensor) >= 0 || staged || record_of(tensor) != nullptr || lasting;
  }
  return staged;
}

void StageRun::run_everywhere(Call& call, const Next& next, const ProgramCall& called) {
  std::vector<StorageId> given;
  for_each_tensor(call.arguments(),
                  [&](size_t, const at::Tensor& tensor) { given.push_back(storage_id(tensor)); });
  // Every stage must make the same kind of tensor, whether or not its own pass has begun.
  std::optional<HiddenFrom> untiled;
  if (!call.has_descriptors()) untiled.emplace(Place::kTiles);
  next(call);
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!is_plain(result)) return;
    // Only lift_fresh is seen of torch.tensor(), and of from_numpy(), whose memory may be older.
    const bool lifted =
        called.name == "aten::lift_fresh" && (result.storage().resizable() || !reruns());
    if (!lifted && std::ranges::count(given, storage_id(result)) > 0) return;
    common_.add(result.storage()) |= called.name.find("empty") != std::string::npos;
  });
}

const OperatorRecord* StageRun::next_record() {
  if (phase_ != Phase::kSkipping) return nullptr;
  for (; log_stage_ < setting_.stage; ++log_stage_, place_ = 0) {
    const StageLog& stage_log = result_.operator_log[log_stage_];
    if (place_ < stage_log.operators.size()) return &stage_log.operators[place_++];
    if (bases_.count() != stage_log.bases) refuse_other_way(log_stage_, "makes views");
  }
  phase_ = Phase::kRunning;
  bases_.begin_stage(std::bind_front(&StageRun::owner_of, this));
  return nullptr;
}

uint64_t StageRun::sign(const Call& call, const ProgramCall& called) {
  return signature_of(call, called, [&](const ProgramCall::Operand& operand) -> int64_t {
    if (const StorageRecord* stored = claimed(operand.tensor)) return stored->number + 1;
    return record_of(operand.tensor) != nullptr || operand.written ? 0 : -1;
  });
}

void StageRun::skip(Call& call, const ProgramCall& called, const OperatorRecord& record) {
  const int stage = log_stage_;
  if (sign(call, called) != record.signature) refuse_other_way(stage, "calls " + called.name);
  digest_inputs(called, stage);
  for (const auto& [tensor, written] : called.operands) {
    if (!written || parameter_of(tensor) >= 0) continue;
    const StorageRecord* before = record_of(tensor);
    const bool this_runs =
        common_.contains(tensor) || (before != nullptr && before->made_in == setting_.run);
    StorageRecord& stored = claim_written(tensor, stage);
    // State that outlasts a run may have been written by this rank, in an earlier stage of its own.
    stored.absent = this_runs || setting_.ranks[stage] != setting_.ranks[setting_.stage];
    if (this_runs && tensor.storage().resizable()) make_placeholder(tensor.storage());
  }
  const std::vector<at::Tensor> made =
      imitate_results(call, called, record, setting_.params.device(), bases_);
  for (size_t i = 0; i < made.size(); ++i) {
    if (record.made[i].on >= 0) continue;
    StorageRecord& stored = claim(made[i], stage);
    stored.absent = std::ssize(record.made[i].contents) < record.made[i].bytes;
    stored.made_in = setting_.run;
  }
  if (called.generator) rng_.skip(*called.generator, record);
}

bool StageRun::ends_before(const ProgramCall& called) {
  const int stage = setting_.stage;
  const uint64_t region = current_region();
  const bool inside_region = region != 0 && region == region_;
  bool needs_later = false;
  bool needs_this = false;
  for (const auto& [tensor, written] : called.operands) {
    const int parameter = parameter_of(tensor);
    if (parameter < 0) continue;
    const std::vector<int>& users = setting_.plan.users[parameter];
    const std::string& name = setting_.params.weights().name(parameter);
    if (written && users.size() > 1)
      refuse_to_split("it writes '", name, "', which several stages use");
    needs_this = needs_this || users.back() <= stage;
    needs_later =
        needs_later || (users.back() > stage && !std::ranges::binary_search(users, stage));
    const int pipeline_rank = stage % setting_.arrangement.grid.pipeline_ranks();
    if (users.back() < stage && !setting_.arrangement.placements[parameter].is_at(pipeline_rank)) {
      refuse_to_split("it uses '", name, "' in stage ", stage, ", and only stage ", users.back(),
                      " has that. Pass an example= that takes this way through the model; to call "
                      "it several times in evaluation, use `with aliquot.gathered(model):`");
    }
  }
  if (needs_later && inside_region) {
    refuse_to_split("stage ", stage,
                    " would end inside a checkpointed function; cut outside it, and pass example=");
  }
  if (needs_later || last_) return needs_later;
  const StagePlan::End& end = setting_.plan.ends[stage];
  return end.parameter >= 0 && anchor_uses_ >= end.use && since_anchor_ >= end.after &&
         !inside_region && !needs_this;
}

void StageRun::run_own(Call& call, const Next& next, const ProgramCall& called) {
  region_ = current_region();
  std::vector<OperatorRecord>& operators = result_.operator_log.back().operators;
  OperatorRecord record{last_ ? 0 : sign(call, called)};
  if (!last_) digest_inputs(called, setting_.stage);
  bool anchor = false;
  for (const auto& [tensor, written] : called.operands) {
    fetch(tensor, called.name);
    const int parameter = parameter_of(tensor);
    anchor = anchor || (!last_ && parameter >= 0 &&
                        parameter == setting_.plan.ends[setting_.stage].parameter);
    if (written && parameter < 0) claim_written(tensor, setting_.stage).written_here = true;
  }
  anchor_uses_ += anchor ? 1 : 0;
  since_anchor_ = anchor ? 0 : since_anchor_ + (called.converts ? 0 : 1);

  if (called.generator) rng_.before(*called.generator, record);
  result_.checkpointed = result_.checkpointed || (region_ != 0 && c10::GradMode::is_enabled());
  next(call);
  const std::vector<at::Tensor> made = describe_results(call, called, record);
  for (size_t i = 0; i < made.size(); ++i) {
    bases_.add(made[i]);
    if (record.made[i].on < 0) claim(made[i], setting_.stage).written_here = true;
  }
  if (last_) return;
  if (called.generator) rng_.after(*called.generator, record, operators);
  operators.push_back(std::move(record));
}

void StageRun::finish(const Loss& loss) {
  if (next_record() != nullptr) refuse_other_way(log_stage_, "ends");
  if (!last_) return end_stage();
  result_.loss = loss;
  if (!loss.value.defined()) return;
  fetch(loss.value, "the loss");
  if (!loss.value.requires_grad()) return;
  result_.loss_edge = gradient_edge(loss.value);
  bases_.seal({&result_.loss_edge});
}

}  // namespace aliquot
