// How Runtime judges a step's gradients: their norm, clipping, and whether to skip the step.
#include "engine/runtime.h"

#include "internals/tensors.h"

namespace aliquot {
namespace {

constexpr int kMostSkipsInARow = 20;
constexpr const char* kLookForNan =
    "check the data and the loss for inf and NaN, or lower the learning rate";

}  // namespace

bool Runtime::may_judge_late(const OptimizerSpec& optimizer) const {
  const auto is_lamb = [](const GroupSpec& group) {
    return group.settings.algorithm == Algorithm::kLamb;
  };
  // The next backward pass needs the loss scale.
  if (!all_have_kernels_ || optimizers_ > 1 || loss_scale_.dynamic() || optimizer.foreign_step ||
      std::ranges::any_of(optimizer.groups, is_lamb) || !LateNorm::is_possible(shards())) {
    return false;
  }
  bool any = false;
  for (int parameter = 0; parameter < std::ssize(optimized_); ++parameter) {
    if (!shards().reducer().has(parameter)) continue;
    if (!optimized_[parameter]) return false;
    any = true;
  }
  return any;
}

bool Runtime::admit_gradients(const Assembly& assembly, const OptimizerSpec& optimizer) {
  const auto group = std::ranges::find_if(
      optimizer.groups, [](const GroupSpec& each) { return !each.parameters.empty(); });
  TensorId identity =
      group == optimizer.groups.end() ? nullptr : tensor_id(group->parameters.front());
  SharedVerdict& shared = shared_verdict_;
  if (optimizers_ > 1 && !reports_.with_gradients && !skip_for_ && !shared.optimizers.empty() &&
      shared.optimizers.insert(identity).second) {
    ++shared.uses;
    return shared.admitted;
  }
  shared.optimizers = {identity};
  return shared.admitted = judge_gradients(assembly, optimizer);
}

bool Runtime::judge_gradients(const Assembly& assembly, const OptimizerSpec& optimizer) {
  const bool speaking = assembly.rank() == assembly.ranks().front();
  if (const auto rank = std::exchange(skip_for_, std::nullopt)) {
    record_skip(concat("rank ", *rank, " ran out of memory"), "use smaller micro-batches",
                speaking);
    return false;
  }
  Reducer& reducer = shards().reducer();
  const std::optional<double> max_norm = options_.max_grad_norm;
  if (may_judge_late(optimizer)) {
    const auto late = std::make_shared<LateNorm>(shards(), max_norm);
    if (max_norm) reducer.scale_later([=] { return clip_factor(late->get(), max_norm); });
    verdict_ = {late, stepped_};
    return true;
  }
  const GradientNorm norm = gradient_norm(shards(), assembly, kStep);
  const bool finite = norm.first_not_finite < 0;
  if (finite && reports_.with_bad_loss) {
    record_skip(concat("the loss on rank ", *reports_.with_bad_loss, " is not finite"), kLookForNan,
                speaking);
    return false;
  }
  const double factor = clip_factor(norm, max_norm);
  reducer.scale(factor);
  loss_scale_.record(!finite);
  binding_->gradients().set_loss_scale(loss_scale_.value());
  if (!finite && options_.update_in_backward) {
    step_fault_ =
        concat("the gradient of '", shards().layout().parameters()[norm.first_not_finite].name,
               "' is not finite, and update_in_backward cannot skip a step, so the "
               "weights are spoilt; load a checkpoint");
    record_step({norm.value}, 1, false);
    return true;
  }
  // No zero_grad() reaches these, so they would spoil every later step.
  for (int parameter = 0; !finite && parameter < std::ssize(optimized_); ++parameter) {
    if (!optimized_[parameter]) binding_->gradients().drop(parameter);
  }
  record_step(norm, factor, speaking);
  return finite;
}

void Runtime::hear_verdict() {
  std::optional<Verdict> verdict = std::exchange(verdict_, std::nullopt);
  if (!verdict) return;
  const GradientNorm norm = verdict->norm->get();
  if (norm.first_not_finite >= 0) {
    native_->uncount_step();
    stepped_ = std::move(verdict->stepped_before);
  }
  record_step(norm, clip_factor(norm, options_.max_grad_norm), mesh_->world().rank() == 0);
}

void Runtime::record_step(const GradientNorm& norm, double clip_factor, bool speaking) {
  history_.grad_norm = norm.value;
  const double clipped = norm.value * clip_factor;
  history_.clipped_grad_norm = clipped;
  if (norm.first_not_finite >= 0) {
    const std::string& name = shards().layout().parameters()[norm.first_not_finite].name;
    return record_skip(concat("the gradient of '", name, "' is not finite"), kLookForNan, speaking);
  }
  ++history_.steps;
  skipped_in_a_row_ = 0;
  if (speaking && options_.moments == "8bit" && clipped > formats::kLargestByteMoment &&
      !std::exchange(warned_of_saturation_, true)) {
    notice(concat("step ", history_.steps, " has a gradient norm of ", clipped,
                  ", and moments=\"8bit\" caps an element's moments at those of a gradient of ",
                  formats::kLargestByteMoment, "; a max_grad_norm up to that rules this out"));
  }
}

void Runtime::record_skip(const std::string& cause, const std::string& remedy, bool speaking) {
  ++history_.steps;
  ++history_.skipped_steps;
  if (++skipped_in_a_row_ >= kMostSkipsInARow) {
    step_fault_ =
        concat(skipped_in_a_row_, " steps in a row were skipped, and ", cause, "; ", remedy);
  } else if (speaking) {
    notice(concat(
        "step ", history_.steps, " skipped: ", cause,
        loss_scale_.dynamic() ? concat("; the loss scale is now ", loss_scale_.value()) : ""));
  }
}

void Runtime::raise_step_fault() {
  if (const auto fault = std::exchange(step_fault_, std::nullopt)) fail(*fault);
}

}  // namespace aliquot
