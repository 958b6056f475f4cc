#include "params/parameter_layer.h"

#include "internals/keys.h"
#include "params/held_weights.h"
#include "params/weight_locks.h"
#include "params/writes.h"

namespace aliquot {
namespace {

using WeightUses = c10::SmallVector<WeightUse, 2>;

/// Zeroing clears a gradient. Any other use that has come this far, no layer above could serve.
void zero_gradients(Call& call, const WeightUses& gradients) {
  for (const WeightUse& use : gradients) {
    if (call.info.role != Role::kZero ||
        use.tensor.numel() != use.params->weights().user_meta(use.parameter).numel()) {
      fail(use.params->gradients().refusal(use.parameter));
    }
  }
  for (const WeightUse& use : gradients) {
    const Unintercepted plain;
    use.params->gradients().zero(use.parameter, use.tensor);
  }
  for (const Operand& operand : call.operands()) {
    if (!operand.tag || !operand.tag->gradient) operand.tensor.zero_();
  }
  // zero_ returns its one argument, and _foreach_zero_ nothing.
  if (call.info.result_count == 0) call.finish({});
}

/// Keeps weights unsharded while it lives.
class Unsharded {
 public:
  // Delegating makes the destructor run if an `unshard` throws.
  explicit Unsharded(const WeightUses& uses) : Unsharded() {
    for (const WeightUse& use : uses) {
      if (!use.whole) use.params->weights().residency().unshard(use.parameter, true, use.tensor);
      uses_ = {uses.data(), uses_.size() + 1};
    }
  }
  Unsharded(const Unsharded&) = delete;
  Unsharded& operator=(const Unsharded&) = delete;
  ~Unsharded() {
    for (const WeightUse& use : uses_) {
      if (!use.whole) use.params->weights().residency().reshard(use.parameter);
    }
  }

 private:
  Unsharded() = default;

  WeightReadLock lock_;
  std::span<const WeightUse> uses_;
};

/// Only a parameter's own data are of interest. It may have left its tagged storage before.
void before_set_data(const Call& call) {
  const at::Tensor& tensor = call.arguments()[0].toTensor();
  const at::Tensor& data = call.arguments()[1].toTensor();
  if (tensor.is_nested() || data.is_nested() || tensor.sym_sizes() == data.sym_sizes()) return;
  for (const auto& params : ShardedParams::all()) {
    for (int parameter = 0; parameter < params->weights().count(); ++parameter) {
      if (params->weights().user_tensor(parameter).is_same(tensor))
        params->gradients().before_set_data(parameter, data.sizes());
    }
  }
}

void start_edits(const OperatorInfo& info, const WeightUses& uses) {
  for (const WeightUse& use : uses) {
    if (use.written) announce_unseen_write(use.tensor);
  }
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  const bool renorms = info.role == Role::kRenormRows;
  bool first = true;
  for (const WeightUse& use : uses) {
    if (use.written && use.whole) use.whole->buffer.edit = Edit::kAny;
    if (!use.written || use.whole) continue;
    if (std::exchange(first, false) && !info.communicates())
      use.params->limit_write_buffers(use.parameter);
    // Whatever loads weights loads buffers too.
    if (!renorms && !use.params->gradients().any_taken()) use.params->buffer_backup().distrust();
    use.params->weights().edits().start(use.parameter, renorms ? Edit::kRows : Edit::kAny);
    // A collective's threads use the memory after the operator has returned.
    if (info.communicates()) use.params->weights().edits().hold(use.parameter);
  }
}

void write_weights(Call& call, const Next& next, const WeightUses& uses) {
  const auto is_mixed = [](const WeightUse& use) { return use.params->traits().mixed; };
  if (std::ranges::any_of(uses, is_mixed) && split_foreach(call)) return;
  start_edits(call.info, uses);
  const Unsharded unsharded(uses);
  if (!call.info.communicates() && !call.info.stateful && write_exactly(call, uses)) return;
  // What the renormalisation does inside is not a second edit.
  std::optional<Unintercepted> plain;
  if (call.info.role == Role::kRenormRows) plain.emplace();
  next(call);
  for (const WeightUse& use : uses) {
    if (use.written) use.write_buffer()->low_bits = {};
  }
}

void read_weights(Call& call, const Next& next, WeightUses uses) {
  for (const WeightUse& use : uses) {
    if (use.params->traits().trained && at::GradMode::is_enabled())
      use.params->buffer_backup().take();
  }
  // The layer of tiles reads such a weight from the shards.
  const auto is_tiled = [&](const WeightUse& use) {
    return !use.whole && use.params->weights().residency().is_tiled(use.parameter) &&
           call.can_be_tiled();
  };
  uses.erase(std::remove_if(uses.begin(), uses.end(), is_tiled), uses.end());
  const Unsharded unsharded(uses);
  // Others may copy a weight inside, as `hstack` does, or write one despite their schema.
  const bool only_reads =
      (call.info.cast != CastRule::kNone && call.info.cast != CastRule::kFollowSelf) ||
      (call.info.sharding == ShardingRule::kPointwise && !call.info.is_composite);
  only_reads ? next.ignore(call) : next(call);
  if (call.info.is_aten) return;
  // A custom operator may be a C++ Function, whose backward is no operator.
  std::set<Node*> nodes;
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    const NodePtr& node = result.grad_fn();
    if (node && node->name().find("CppNode") != std::string::npos &&
        nodes.insert(node.get()).second)
      hold_in_backward(node, c10::fmap(uses, [](auto& use) { return use.tensor; }));
  });
}

}  // namespace

void ParameterLayer::run(Call& call, const Next& next) {
  const bool tagged = call.has_descriptors();
  if (call.info.precedes_set_data) before_set_data(call);
  if (!call.info.reads_data()) return tagged ? next(call) : next.ignore(call);
  if (!tagged && !call.info.is_mutable) return next.ignore(call);

  WeightUses weights;
  WeightUses gradients;
  for (const Operand& operand : call.operands()) {
    const std::optional<Tag>& tag = operand.tag;
    if (!tag && operand.usage >= Usage::kUpdate && !call.info.communicates())
      StaleAliases::refuse_write(operand.tensor);
    if (operand.usage == Usage::kView) continue;
    if (auto params = tag ? tag->owner.lock() : nullptr) {
      if (tag->non_local && !tag->gradient) fail(params->weights().refusal(tag->parameter));
      (tag->gradient ? gradients : weights)
          .push_back({std::move(params), tag->parameter, operand.tensor, operand.is_written()});
    } else if (const auto info = find_info<MaterializedInfo>(operand.tensor)) {
      if (const auto whole = info->lock())
        weights.push_back(
            {whole->owner.lock(), whole->parameter, operand.tensor, operand.is_written(), whole});
    }
  }
  if (!gradients.empty()) return zero_gradients(call, gradients);
  // A composite view, such as `reshape`, may go on to copy a weight.
  if (weights.empty()) return tagged && call.info.is_composite ? next(call) : next.ignore(call);
  for (const WeightUse& use : weights) {
    if (call.info.copies && !use.written) use.params->weights().edits().note_copied(use.parameter);
  }
  std::ranges::any_of(weights, &WeightUse::written) ? write_weights(call, next, weights)
                                                    : read_weights(call, next, std::move(weights));
}

}  // namespace aliquot
