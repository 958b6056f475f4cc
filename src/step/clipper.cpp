#include "step/clipper.h"

#include <cmath>

namespace aliquot {
namespace {

constexpr int kMostSkipsInARow = 20;
constexpr const char* kLookForNan =
    "check the data and the loss for inf and NaN, or lower the learning rate";

}  // namespace

GradientClipper::GradientClipper(ShardedModel& model, FusedOptimizer& fused, Settings settings)
    : model_(model),
      fused_(fused),
      settings_(settings),
      loss_scale_(model.params().traits().loss_scaled) {
  model.gradients().set_loss_scale(loss_scale_.value());
  model.listen(*this);
}

bool GradientClipper::may_clip_on_device(const Communicator& ranks,
                                         const OptimizerSpec& optimizer) const {
  const auto is_lamb = [](auto& group) { return group.settings.algorithm == Algorithm::kLamb; };
  const auto lacks_kernels = [](const Layout::Unit& unit) {
    return unit.trainable && unit.format == Format::kOther;
  };
  const Policy& policy = model_.shards().store().policy();
  // The next backward pass needs the dynamic loss scale, and to know which residuals to keep.
  const Mesh& mesh = *model_.mesh();
  const bool has_residuals = policy.compress_gradients && mesh.job().hosts().count() > 1;
  if (!settings_.all_have_kernels || settings_.optimizers > 1 || loss_scale_.dynamic() ||
      forbids_skips_ || optimizer.unfused_step || ranks.group != mesh.step_group().group ||
      std::ranges::any_of(optimizer.groups, is_lamb)) {
    return false;
  }
  bool may = !has_residuals && policy.locations.farthest() == Location::kDevice &&
             std::ranges::none_of(model_.shards().layout().units(), lacks_kernels);
  for (int parameter = 0; parameter < model_.table().size(); ++parameter)
    may = may && (!model_.shards().reducer().has(parameter) || model_.table().optimized[parameter]);
  // Stages differ in their parameters, and shard groups in their hosts.
  return mesh.is_flat() ? may
                        : model_.shards().all_gather_distinct(ranks, kStep, may).size() == 1 && may;
}

bool GradientClipper::clip(const Communicator& ranks, const OptimizerSpec& optimizer,
                           const SyncReport& report) {
  const auto& groups = optimizer.groups;
  const auto first = std::ranges::find_if(groups, [](auto& of) { return !of.parameters.empty(); });
  TensorId identity = first == groups.end() ? nullptr : tensor_id(first->parameters.front());
  if (settings_.optimizers > 1 && !report.with_gradients && !out_of_memory_ &&
      !shared_.optimizers.empty() && shared_.optimizers.insert(identity).second) {
    ++shared_.uses;
    return shared_.takes_step;
  }
  shared_.optimizers = {identity};
  return shared_.takes_step = clip_new_gradients(ranks, optimizer, report);
}

bool GradientClipper::clip_new_gradients(const Communicator& ranks, const OptimizerSpec& optimizer,
                                         const SyncReport& report) {
  const bool logs = ranks.rank() == 0;
  if (const auto rank = std::exchange(out_of_memory_, std::nullopt)) {
    count_out_of_memory(*rank, logs);
    return false;
  }
  Shards& shards = model_.shards();
  const std::optional<double> max_norm = settings_.max_norm;
  if (may_clip_on_device(ranks, optimizer)) {
    const auto norm = std::make_shared<AsyncNorm>(shards, max_norm);
    if (max_norm) shards.reducer().scale_later([=] { return clip_factor(norm->get(), max_norm); });
    pending_ = {norm, model_.table().stepped};
    return true;
  }
  const GradientNorm norm = gradient_norm(shards, all_reduce_among(shards, ranks, kStep));
  const bool finite = norm.first_not_finite < 0;
  if (finite && report.with_bad_loss) {
    count_skip(concat("the loss on rank ", *report.with_bad_loss, " is not finite"), kLookForNan,
               logs);
    return false;
  }
  const double factor = clip_factor(norm, max_norm);
  shards.reducer().clip(factor);
  loss_scale_.record(!finite);
  model_.gradients().set_loss_scale(loss_scale_.value());
  if (!finite && forbids_skips_) {
    fault_ = concat("the gradient of '", model_.name(norm.first_not_finite),
                    "' is not finite, and ", *forbids_skips_,
                    " cannot skip a step, so the weights are spoilt; load a checkpoint");
    count_step({norm.value}, 1, false);
    return true;
  }
  if (!finite) clear_unoptimized_gradients();
  count_step(norm, factor, logs);
  return finite;
}

void GradientClipper::clear_unoptimized_gradients() {
  const ParameterTable& table = model_.table();
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    if (!table.optimized[parameter]) table.tensors[parameter].mutable_grad().reset();
  }
}

void GradientClipper::wait_for_norm() {
  std::optional<PendingNorm> pending = std::exchange(pending_, std::nullopt);
  if (!pending) return;
  const GradientNorm norm = pending->norm->get();
  if (norm.first_not_finite >= 0) {
    fused_.uncount_step();
    model_.table().stepped = std::move(pending->stepped_before);
  }
  count_step(norm, clip_factor(norm, settings_.max_norm), model_.mesh()->step_group().rank() == 0);
}

void GradientClipper::count_step(const GradientNorm& norm, double clip_factor, bool logs) {
  stats_.grad_norm = norm.value;
  const double clipped = norm.value * clip_factor;
  stats_.clipped_grad_norm = clipped;
  if (norm.first_not_finite >= 0) {
    const std::string& name = model_.name(norm.first_not_finite);
    return count_skip(concat("the gradient of '", name, "' is not finite"), kLookForNan, logs);
  }
  ++stats_.steps;
  skipped_in_a_row_ = 0;
  if (logs && model_.shards().store().policy().byte_moments &&
      clipped > formats::kLargestByteMoment && !std::exchange(warned_of_saturation_, true)) {
    notice(concat("step ", stats_.steps, " has a gradient norm of ", clipped,
                  ", and moments=\"8bit\" caps an element's moments at those of a gradient of ",
                  formats::kLargestByteMoment, "; a max_grad_norm up to that rules this out"));
  }
}

void GradientClipper::count_out_of_memory(int rank, bool logs) {
  count_skip(concat("rank ", rank, " ran out of memory"), "use smaller micro-batches", logs);
}

void GradientClipper::count_skip(const std::string& cause, const std::string& remedy, bool logs) {
  ++stats_.steps;
  ++stats_.skipped_steps;
  if (++skipped_in_a_row_ >= kMostSkipsInARow) {
    fault_ = concat(skipped_in_a_row_, " steps in a row were skipped, and ", cause, "; ", remedy);
  } else if (logs) {
    notice(concat(
        "step ", stats_.steps, " skipped: ", cause,
        loss_scale_.dynamic() ? concat("; the loss scale is now ", loss_scale_.value()) : ""));
  }
}

void GradientClipper::raise_fault() {
  if (const auto fault = std::exchange(fault_, std::nullopt)) fail(*fault);
}

void GradientClipper::share_loss_scale(const std::string& call) {
  loss_scale_ = std::ranges::min(model_.shards().world_all_gather_object(call, loss_scale_), {},
                                 &LossScale::value);
  model_.gradients().set_loss_scale(loss_scale_.value());
}

Stats GradientClipper::stats() const {
  Stats stats = stats_;
  stats.loss_scale = loss_scale_.value();
  return stats;
}

Manifest::Progress GradientClipper::progress() const {
  return {stats_.steps,
          stats_.skipped_steps,
          skipped_in_a_row_,
          std::ilogb(loss_scale_.value()),
          loss_scale_.clean_steps(),
          shared_.uses};
}

void GradientClipper::resume(const Manifest& manifest) {
  const Manifest::Progress& progress = manifest.progress;
  stats_.steps = progress.steps;
  stats_.skipped_steps = progress.skipped_steps;
  skipped_in_a_row_ = progress.skipped_in_a_row;
  shared_ = {.uses = progress.shared_steps};
  if (manifest.precision != "fp16") return;
  loss_scale_.resume(std::exp2(progress.loss_scale_log2), progress.clean_steps);
  model_.gradients().set_loss_scale(loss_scale_.value());
}

}  // namespace aliquot
