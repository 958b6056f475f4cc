// Runtime's optimizer step.
#include <iomanip>
#include <set>

#include "engine/agreement.h"
#include "engine/lean_options.h"
#include "engine/lender.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "params/copy_edits.h"
#include "params/raw_writes.h"
#include "params/weight_locks.h"
#include "schedule/program.h"

namespace aliquot {
namespace {

struct Greeting {
  uint64_t facts = 0;
  RankEdits edits;
  /// Parameters that it may have written through NumPy.
  std::vector<int> exposed = {};
  bool has_gradients = false;
  bool losses_finite = true;
  bool out_of_memory = false;

  auto fields() {
    return std::tie(facts, edits, exposed, has_gradients, losses_finite, out_of_memory);
  }
};

std::set<int> units_of(const Layout& layout, const std::vector<int>& parameters) {
  std::set<int> units;
  for (const int parameter : parameters) units.insert(layout.parameters()[parameter].unit);
  return units;
}

/// For work that throws on a data group's ranks, while the other groups would wait for them.
void ending_job_on_error(const Mesh& mesh, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (!mesh.is_flat()) mesh.world().sequencer().abandon(error.what());
    throw;
  }
}

}  // namespace

Assembly Runtime::steppers() const {
  if (averaging_) return Assembly(mesh_->data());
  const bool apart =
      mesh_->grid().positions() > 1 && is_asynchronous(schedule_named(options_.schedule));
  return apart ? mesh_->position() : mesh_->job();
}

void Runtime::meet(const Assembly& assembly, const std::string& call,
                   const std::vector<std::string>& facts) {
  require_whole_step(call);
  lender_->require_idle(call);
  end_pass();
  Weights& weights = binding_->weights();
  if (weights.is_open() && mesh_->splits_model()) {
    fail(call,
         " was called inside aliquot.gathered(), where a model with pipeline= or tensor= has only "
         "copies of its weights; call it after the block");
  }
  const WeightWriteLock alone;
  weights.notice_raw_edits();
  // Where ranks are meant to differ, or a server is updating, copies cannot be compared.
  std::set<int> exposed = weights.take_exposed();
  if (server_ || (averaging_ && assembly.ranks() != steppers().ranks())) exposed.clear();
  draft_raw_writes(shards(), weights, exposed);
  const std::set<int> merged = weights.take_merged();
  const Gradients& gradients = binding_->gradients();
  const Greeting own{hash_facts(facts),
                     {report_edits(weights), {merged.begin(), merged.end()}},
                     {exposed.begin(), exposed.end()},
                     gradients.any_taken(),
                     gradients.losses_were_finite(),
                     gradients.out_of_memory().happened};
  std::vector<uint64_t> hashes;
  std::vector<RankEdits> edits;
  hashes.reserve(assembly.ranks().size());
  edits.reserve(assembly.ranks().size());
  reports_ = {};
  for (Greeting& greeting : shards().meet(assembly, call, own)) {
    const auto report = [rank = assembly.ranks()[hashes.size()]](std::optional<int>& first,
                                                                 bool is) {
      if (is && !first) first = rank;
    };
    report(reports_.with_gradients, greeting.has_gradients);
    report(reports_.with_bad_loss, !greeting.losses_finite);
    report(reports_.out_of_memory, greeting.out_of_memory);
    exposed.insert(greeting.exposed.begin(), greeting.exposed.end());
    hashes.push_back(greeting.facts);
    edits.push_back(std::move(greeting.edits));
  }
  // Only now is it sure that all ranks have queued their part of it.
  hear_verdict();
  require_agreement(assembly, call, hashes, facts);
  if (server_) meet_at_server(edits);
  if (averaging_) note_for_averaging(edits);
  std::vector<EditReports> of_group;
  of_group.reserve(shards().channel().size());
  for (const int rank : shards().channel().job_ranks()) {
    of_group.push_back(edits[assembly.place_of(rank)].drafts);
  }
  const bool trained = binding_->gradients().any_taken();
  ending_job_on_error(*mesh_, [&] {
    merge_edits(shards(), weights, of_group, trained, call);
    spread_edits(shards(), weights, assembly, edits, trained, call);
  });
  binding_->allow_merging_early(true);
  if (!exposed.empty()) {
    // Until they agree, each meeting looks at them again.
    weights.note_exposed(exposed);
    require_equal_copies(shards(), weights, assembly, exposed, call);
    weights.take_exposed();
  }
  raise_step_fault();
}

void Runtime::settle(const Assembly& assembly, const std::string& call,
                     const std::vector<std::string>& facts) {
  lender_->require_idle(call);
  binding_->gradients().flush();
  meet(assembly, call, facts);
  if (reports_.out_of_memory) follow_out_of_memory(assembly, call);
  ending_job_on_error(*mesh_, [&] { binding_->gradients().finish(call); });
}

void Runtime::follow_out_of_memory(const Assembly& assembly, const std::string& call) {
  Gradients& gradients = binding_->gradients();
  if (gradients.handover() != nullptr) return;
  const bool lost =
      gradients.out_of_memory().abandoned || shards().reducer().was_cleared_unevenly();
  if (std::ranges::count(shards().meet(assembly, call, int{lost}), 1) == 0) return;
  skip_for_ = reports_.out_of_memory;
  gradients.clear_all();
  shards().meet(assembly, call);
}

void Runtime::combine_copies(const Assembly& assembly, const std::string& call) {
  if (!copies_) return;
  Gradients& gradients = binding_->gradients();
  const bool changed = std::exchange(combined_at_, gradients.changes()) != gradients.changes();
  copies_->combine(assembly, changed, call, [&] { gradients.finish(call); });
}

void Runtime::gradients_cleared() {
  const EngineScope scope;
  binding_->gradients().note_zero_grad();
  binding_->gradients().announce_clears();
  shards().channel().sequencer().post({NoteKind::kFence, 0, "zero_grad()"});
}

void Runtime::scale_gradients(double factor, const std::string& call) {
  const EngineScope scope;
  if (options_.update_in_backward) {
    if (factor == 1) return;
    fail(call, " would scale the gradients by ", factor,
         ", but update_in_backward has applied them; give "
         "every rank one micro-batch, and a loss_fn that returns a mean");
  }
  settle(steppers(), call);
  shards().reducer().scale(factor);
  // Other positions may have had other factors.
  combined_at_ = -1;
}

std::vector<ParameterGroup> Runtime::groups_of(const OptimizerSpec& optimizer) const {
  check_lean_optimizer(optimizer, options_);
  std::vector<ParameterGroup> groups;
  for (const GroupSpec& spec : optimizer.groups) {
    ParameterGroup& group = groups.emplace_back(spec.settings);
    for (const at::Tensor& tensor : spec.parameters) group.parameters.push_back(index_of(tensor));
  }
  return groups;
}

void Runtime::require_whole_step(const std::string& call) const {
  const Handover* handover = binding_->gradients().handover();
  if (handover != nullptr && handover->has_begun()) handover->refuse(call);
}

void Runtime::follow_optimizer(std::function<OptimizerSpec()> current) {
  if (!options_.update_in_backward) return;
  binding_->gradients().set_handover(std::make_unique<Handover>(
      binding_->weights(), shards().layout(), EarlyUpdate::create(shards(), native_),
      [this, current = std::move(current)] { return groups_of(current()); }));
}

void Runtime::update(const Assembly& assembly, const std::vector<ParameterGroup>& groups,
                     const OptimizerSpec& optimizer) {
  Store& store = shards().store();
  const Layout& layout = store.layout();
  Weights& weights = binding_->weights();
  std::vector<int> changed;
  for (const ParameterGroup& group : groups) {
    for (const int parameter : group.parameters) {
      if (!shards().reducer().has(parameter)) continue;
      changed.push_back(parameter);
      stepped_[parameter] = true;
      if (averaging_) averaging_->note(parameter);
      weights.bump_version(parameter);
    }
  }
  if (optimizer.foreign_step) return run_own_step(assembly, optimizer);
  const bool whole_optimizer = store.policy().optimizer == Placement::kWhole;
  for (const int unit : units_of(layout, changed)) {
    if (whole_optimizer) shards().all_gather(Plane::kGradients, Plane::kLocal, unit);
  }
  if (whole_optimizer) shards().meet(kStep);
  native_->step(groups, assembly, kStep, verdict_ ? verdict_->norm->factor() : at::Tensor());

  if (!whole_optimizer && store.policy().weights == Placement::kWhole) {
    shards().meet(kStep);
    for (const int unit : units_of(layout, changed)) {
      shards().all_gather(Plane::kWeights, Plane::kWeights, unit);
    }
  }
  shards().meet(kStep);
  weights.refresh(changed);
}

void Runtime::step(const OptimizerSpec& optimizer, const NamedTensors& buffers) {
  const EngineScope scope;
  const WeightWriteLock alone;
  std::vector<ParameterGroup> groups = groups_of(optimizer);
  Handover* handover = binding_->gradients().handover();
  if (handover == nullptr) return take_step(optimizer, groups, buffers);
  binding_->gradients().flush();
  const std::optional<std::string> complaint = handover->end(groups);
  try {
    take_step(optimizer, groups, buffers);
  } catch (...) {
    handover->spoil();
    throw;
  }
  if (complaint) fail(*complaint);
}

void Runtime::take_step(const OptimizerSpec& optimizer, const std::vector<ParameterGroup>& groups,
                        const NamedTensors& buffers) {
  std::vector<std::string> facts = describe_buffers(buffers);
  for (const ParameterGroup& group : groups) {
    for (const int parameter : group.parameters) optimized_[parameter] = true;
    const std::string name = concat(optimizer.name, "'s group ", &group - groups.data());
    facts.push_back(concat(name, " has lr=", std::setprecision(17), group.lr));
    facts.push_back(concat(name, " has ", group.parameters.size(),
                           " parameters and settings with hash ", std::hex,
                           hash_facts({encode(group)})));
  }
  BufferBackup& backup = binding_->buffer_backup();
  if (server_) {
    push_to_server(groups, kStep);
  } else {
    const Assembly assembly = steppers();
    settle(assembly, kStep, facts);
    combine_copies(assembly, kStep);
    const bool admitted = admit_gradients(assembly, optimizer);
    if (!admitted) backup.restore(buffers);
    if (verdict_ && !buffers.empty())
      backup.restore(buffers, verdict_->norm->factor().isnan().all());
    copy_buffers_from_leader(shards(), buffers, !averaging_);
    if (admitted) update(assembly, groups, optimizer);
  }
  // Each of a model's optimizers takes a step of its own.
  if (averaging_ &&
      (history_.steps + shared_verdict_.uses) % (*options_.average_every * optimizers_) == 0) {
    meet(concat(kStep, ", which averages the weights"), facts);
    average_weights(kStep);
    copy_buffers_from_leader(shards(), buffers, true);
  }
  binding_->weights().forget_uses();
  // A compiled model's passes begin unseen.
  const bool unseen = binding_->gradients().any_taken() && !backup.is_taken();
  backs_up_after_step_ = backs_up_after_step_ || unseen;
  backup.reset(buffers);
  if (backs_up_after_step_) backup.take();
  binding_->gradients().end_step();
  for (const ParameterGroup& group : groups) {
    for (const int parameter : group.parameters) binding_->gradients().mark_stepped(parameter);
  }
  Pooling::end_step();
  raise_step_fault();
}

}  // namespace aliquot
