#include "gradients/layer.h"

#include "gradients/on_shards.h"
#include "gradients/operand.h"
#include "graph/operands.h"
#include "internals/backward.h"
#include "params/collectives.h"
#include "params/edits.h"
#include "params/writes.h"

namespace aliquot {
namespace {

bool is_gradient(const Operand& operand) {
  return operand.tag && operand.tag->gradient;
}

/// Whether it only clears whole gradients, which a rank may do without waiting for the others.
bool only_clears(const Call& call) {
  return call.info.role == Role::kZero && std::ranges::all_of(call.operands(), [](auto& operand) {
           const auto params = is_gradient(operand) ? operand.tag->owner.lock() : nullptr;
           return !params || (operand.tensor.is_non_overlapping_and_dense() &&
                              operand.tensor.nbytes() == operand.tensor.storage().nbytes());
         });
}

struct GatheredGradient {
  GradientOperand gradient;
  at::Tensor flat;
  /// Its hash before the call, if that may write it.
  std::optional<uint64_t> hash = std::nullopt;

  /// Each rank has made the edit on its own copy, and keeps its shard of that.
  void write_back(const std::string& name) const {
    const OwnOperators own;
    const uint64_t now = hash ? hash_of(flat) : 0;
    if (now == hash.value_or(0)) return;
    const auto take = [local = gradient.local_elements(flat)](const at::Tensor& to, Range range) {
      to.copy_(part(local, range));
    };
    gradient.access->edit({{gradient.parameter, take}},
                          concat("calls ", name, " on the gradient of '",
                                 gradient.access->weights().name(gradient.parameter),
                                 "', with a result whose hash is ", std::hex, now));
  }
};

void run_on_gathered(Call& call, const Next& next) {
  std::vector<GatheredGradient> copies;
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  call.replace_operands([&](const Operand& operand) -> at::Tensor {
    const auto gradient = GradientOperand::of(operand.tensor);
    if (!gradient) return operand.tensor;
    if (operand.is_written() && call.info.stateful)
      fail(call.name(), " cannot be called on .grad; assign a new tensor to .grad instead");
    auto copy = std::ranges::find_if(copies, [&](const GatheredGradient& each) {
      return lies_in(each.gradient.tensor, operand.tensor.storage());
    });
    if (copy == copies.end()) copy = copies.insert(copy, {*gradient, gradient->gather()});
    const OwnOperators own;
    if (operand.is_written() && !copy->hash) copy->hash = hash_of(copy->flat);
    return swapped.emplace_back(operand.tensor, on_storage(operand.tensor, copy->flat.storage()))
        .second;
  });
  next(call);
  if (call.info.communicates()) std::ranges::for_each(call.results(), wait_for_work);
  for (const GatheredGradient& copy : copies) copy.write_back(call.name());
  restore_originals(call.results(), swapped);
}

/// A rank that is in a collective of all ranks could not be interrupted.
void serve_before_collective(const Call& call) {
  const c10::IValue& group = named_argument(call, "process_group");
  const c10::IValue& returns_at_once = named_argument(call, "async_op");
  if (group.isNone() || in_backward() || (returns_at_once.isBool() && returns_at_once.toBool()))
    return;
  serve_gradients_before(collective_label(call), process_group_size(group));
}

}  // namespace

void GradientLayer::run(Call& call, const Next& next) {
  const bool any = call.has_descriptors() && std::ranges::any_of(call.operands(), is_gradient);
  const auto is_used = [](const Operand& each) {
    return is_gradient(each) && each.usage != Usage::kView;
  };
  if (!any) {
    if (call.info.role == Role::kCollective) serve_before_collective(call);
    return next.ignore(call);
  }
  // A view, or an operator that reads no data, may go on to call one that does.
  if (!call.info.reads_data() || std::ranges::none_of(call.operands(), is_used) ||
      only_clears(call))
    return next(call);
  if (take_norms_on_shards(call) || unscale_on_shards(call) || edit_on_shards(call)) return;
  if (!split_foreach(call)) run_on_gathered(call, next);
}

void reduce_gradients_of(const std::vector<at::Tensor>& parameters, double order) {
  if (in_backward()) return;
  std::vector<std::shared_ptr<GradientAccess>> all;
  for (const at::Tensor& parameter : parameters) {
    const std::optional<Tag> tag = find_tag(parameter);
    const auto params = tag ? tag->owner.lock() : nullptr;
    auto access = params ? params->gradient_access.lock() : nullptr;
    if (access && std::ranges::count(all, access) == 0) all.push_back(std::move(access));
  }
  const OwnOperators own;
  for (const auto& access : all) access->reduce(order > 0 ? order : 2);
}

void serve_gradients_before(const std::string& call, std::optional<int> ranks) {
  const OwnOperators own;
  for (const auto& params : ShardedParams::all()) {
    const auto access = params->gradient_access.lock();
    const int size = params->shards().mesh().world().size();
    const bool all = size > 1 && size == ranks.value_or(size);
    if (access && all && access->serve_before(call)) return;
  }
}

}  // namespace aliquot
