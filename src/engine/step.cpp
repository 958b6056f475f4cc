// Runtime's optimizer step.
#include <iomanip>
#include <set>

#include "engine/agreement.h"
#include "engine/foreign.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "graph/edits.h"
#include "optim/norm.h"

namespace aliquot {
namespace {

constexpr const char* kStep = "optimizer.step()";
constexpr int kMostSkipsInARow = 20;

struct Greeting {
  uint64_t facts = 0;
  EditReports edits;

  auto fields() { return std::tie(facts, edits); }
};

std::set<int> units_of(const Layout& layout, const std::vector<int>& parameters) {
  std::set<int> units;
  for (const int parameter : parameters) units.insert(layout.parameters()[parameter].unit);
  return units;
}

}  // namespace

void Runtime::meet(const std::string& call, const std::vector<std::string>& facts) {
  end_pass();
  Weights& weights = binding_->weights();
  weights.notice_raw_edits();
  std::vector<uint64_t> hashes;
  std::vector<EditReports> edits;
  for (Greeting& greeting :
       shards().meet(call, Greeting{hash_facts(facts), report_edits(weights)})) {
    hashes.push_back(greeting.facts);
    edits.push_back(std::move(greeting.edits));
  }
  require_agreement(shards().channel(), call, hashes, facts);
  merge_edits(shards(), weights, edits, binding_->gradients().any_taken(), call);
  binding_->allow_merging_early(true);
}

void Runtime::settle(const std::string& call, const std::vector<std::string>& facts) {
  binding_->gradients().flush();
  meet(call, facts);
  binding_->gradients().finish(call);
}

void Runtime::gradients_cleared() {
  const EngineScope scope;
  binding_->gradients().announce_clears();
  shards().channel().sequencer().post({NoteKind::kFence, 0, "zero_grad()"});
}

void Runtime::scale_gradients(double factor, const std::string& call) {
  const EngineScope scope;
  settle(call);
  shards().reducer().scale(factor);
}

/// Clips the gradients, or gives false if the step must be skipped.
bool Runtime::admit_gradients() {
  const GradientNorm norm = gradient_norm(shards(), kStep);
  const bool finite = norm.first_not_finite < 0;
  const double factor =
      finite && options_.max_grad_norm ? clip_factor(norm.value, *options_.max_grad_norm) : 1;
  shards().reducer().scale(factor);
  ++history_.steps;
  history_.grad_norm = norm.value;
  history_.clipped_grad_norm = norm.value * factor;
  loss_scale_.record(!finite);
  binding_->gradients().set_loss_scale(loss_scale_.value());
  skipped_in_a_row_ = finite ? 0 : skipped_in_a_row_ + 1;
  if (finite) return true;

  ++history_.skipped_steps;
  const std::string cause =
      concat("the gradient of '", shards().layout().parameters()[norm.first_not_finite].name,
             "' is not finite");
  // No zero_grad() reaches these, so they would spoil every later step.
  for (int parameter = 0; parameter < std::ssize(optimized_); ++parameter) {
    if (!optimized_[parameter]) binding_->gradients().drop(parameter);
  }
  if (skipped_in_a_row_ >= kMostSkipsInARow) {
    fail(skipped_in_a_row_, " steps in a row were skipped, and ", cause,
         "; check the data and the loss for inf and NaN, or lower the learning rate");
  }
  if (shards().channel().rank() == 0) {
    notice(concat(
        "step ", history_.steps, " skipped: ", cause,
        loss_scale_.dynamic() ? concat("; the loss scale is now ", loss_scale_.value()) : ""));
  }
  return false;
}

void Runtime::update(const std::vector<ParameterGroup>& groups,
                     const std::function<void()>& foreign_step) {
  Store& store = shards().store();
  const Layout& layout = store.layout();
  Weights& weights = binding_->weights();
  std::vector<int> parameters;
  std::vector<int> changed;
  for (const ParameterGroup& group : groups) {
    for (const int parameter : group.parameters) {
      parameters.push_back(parameter);
      if (!shards().reducer().has(parameter)) continue;
      changed.push_back(parameter);
      stepped_[parameter] = true;
      // As in PyTorch, a graph from before the step now refuses to run backward.
      weights.tensor(parameter).unsafeGetTensorImpl()->bump_version();
    }
  }
  const bool whole_optimizer = store.policy().optimizer == Placement::kWhole;
  for (const int unit : units_of(layout, changed)) {
    if (is_half(layout.units()[unit].format)) store.ensure(Plane::kWeightsRest, unit);
    if (whole_optimizer) shards().all_gather(Plane::kGradients, Plane::kLocal, unit);
  }
  // Another optimizer may read from any rank, so all planes must be there.
  if (whole_optimizer || foreign_step) shards().meet(kStep);

  if (foreign_step) {
    changed = run_foreign_optimizer(*binding_, parameters, foreign_step, kStep);
    binding_->allow_merging_early(true);
  } else {
    native_->step(groups, kStep);
  }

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
  std::vector<ParameterGroup> groups;
  std::vector<std::string> facts = describe_buffers(buffers);
  for (const GroupSpec& spec : optimizer.groups) {
    ParameterGroup& group = groups.emplace_back(spec.settings);
    for (const at::Tensor& tensor : spec.parameters) {
      group.parameters.push_back(index_of(tensor));
      optimized_[group.parameters.back()] = true;
    }
    const std::string name = concat(optimizer.name, "'s group ", groups.size() - 1);
    facts.push_back(concat(name, " has lr=", std::setprecision(17), group.lr));
    facts.push_back(concat(name, " has ", group.parameters.size(),
                           " parameters and settings with hash ", std::hex,
                           hash_facts({encode(group)})));
  }
  settle(kStep, facts);
  copy_buffers_from_rank_0(shards(), buffers);
  if (admit_gradients()) update(groups, optimizer.foreign_step);
  binding_->weights().forget_uses();
  binding_->gradients().forget_taken();
}

}  // namespace aliquot
