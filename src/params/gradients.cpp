#include "params/gradients.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "dispatch/pass_context.h"
#include "internals/hooks.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/tensors.h"
#include "params/sharded_params.h"
#include "precision/unscaled_hooks.h"

namespace aliquot {
namespace {

/// Rows that the gradient does not have become -0, and its own zeros +0. Sums keep that difference,
/// so an optimizer that wants a sparse gradient can be given exactly the rows that any rank had.
at::Tensor densify(const at::Tensor& sparse) {
  const at::Tensor merged = sparse.coalesce();
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& index : merged.indices().unbind()) indices.push_back(index);
  return merged.values().new_full(merged.sizes(), -0.0).index_put_(indices, merged.values() + 0.0);
}

/// Reads a tiled gradient, in the dtype and the order of memory of its weight's `meta`.
GradientQueue::Pieces pieces_of(const at::Tensor& gradient, const at::Tensor& meta) {
  const Intercepted by_the_layer_of_tiles;
  const at::Tensor laid_out =
      gradient.strides() == meta.strides()
          ? gradient
          : gradient.new_empty_strided(meta.sizes(), meta.strides()).copy_(gradient);
  return [laid_out, type = meta.scalar_type()](Range range) {
    const Intercepted again;
    at::Tensor piece =
        flat_view(laid_out, range.begin, range.size()).to(type, false, /*copy=*/true);
    announce_unseen_read(piece);
    return piece;
  };
}

}  // namespace

Gradients::Gradients(Shards& shards, Weights& weights, bool wanted)
    : shards_(shards),
      weights_(weights),
      wanted_(wanted),
      queue_(shards),
      placeholders_(weights, wanted),
      slots_(weights.count()) {}

void Gradients::attach(const std::weak_ptr<ShardedParams>& owner) {
  owner_ = owner;
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    hook(parameter, true);
    if (weights_.is_non_local(parameter)) hook(parameter, false);
  }
}

void Gradients::hook(int parameter, bool is_user) {
  const at::Tensor& tensor = is_user ? weights_.user_tensor(parameter) : weights_.tensor(parameter);
  if (!(tensor.is_floating_point() || tensor.is_complex()) || tensor.is_inference()) return;
  const bool trainable = tensor.requires_grad();
  tensor.set_requires_grad(true);
  auto node = grad_accumulator(tensor);
  tensor.set_requires_grad(trainable);
  // On the node, since a tensor has one slot for a post-accumulate hook, and that is the user's.
  node->add_pre_hook(
      pre_hook([this, owner = owner_, parameter, is_user](const TensorList& gradients) {
        const auto alive = owner.lock();
        if (!alive || slots_[parameter].accumulators.empty()) return gradients;
        // A dry run takes the memory that a real one will.
        if (current_pass().dry_run && gradients[0].defined() &&
            !weights_.residency().has_tiled_gradient(parameter))
          announce_unseen_read(own_term_of(gradients[0]));
        if (current_pass().dry_run) return TensorList(1);
        before_accumulation(parameter, is_user);
        const double scale = current_pass().loss_scale;
        const bool scaled = keeps_sum(parameter) && (scale != 1 || alive->traits().loss_scaled);
        if (!scaled) return gradients;
        // Or a hook could not assign the fp32 gradient that it is shown.
        weights_.user_tensor(parameter).set_grad_dtype(std::nullopt);
        return TensorList{unscale(gradients[0], scale)};
      }));
  node->add_post_hook(post_hook([this, owner = owner_, parameter, is_user] {
    if (const auto alive = owner.lock();
        alive && !current_pass().dry_run && !slots_[parameter].accumulators.empty())
      after_accumulation(parameter, is_user);
  }));
  nodes_.emplace(node.get(), weights_.is_non_local(parameter) ? -1 : parameter);
  // The tensor holds the node weakly, and the hooks would go with it.
  slots_[parameter].accumulators.push_back(std::make_shared<NodePtr>(std::move(node)));
}

void Gradients::before_set_data(int parameter, at::IntArrayRef sizes) {
  const std::lock_guard lock(mutex_);
  const Slot& slot = slots_[parameter];
  if (slot.accumulators.empty() || weights_.shards().mesh().splits_model()) return;
  const bool fits = sizes == weights_.user_meta(parameter).sizes();
  if (!fits) placeholders_.take_away(parameter);
  set_accumulator(weights_.user_tensor(parameter),
                  fits ? *std::static_pointer_cast<NodePtr>(slot.accumulators.front()) : NodePtr());
}

void Gradients::detach() {
  const std::lock_guard lock(mutex_);
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    placeholders_.take_away(parameter);
    placeholders_.revoke(parameter);
    slots_[parameter].accumulators.clear();
  }
}

int Gradients::unwatched(torch::autograd::Node* accumulator) const {
  const auto found = nodes_.find(accumulator);
  if (found == nodes_.end() || found->second < 0 || !wanted_) return -1;
  const at::Tensor& tensor = weights_.user_tensor(found->second);
  const bool watched = accumulator->pre_hooks().size() + accumulator->post_hooks().size() > 2 ||
                       has_gradient_hooks(tensor);
  return watched || !tensor.requires_grad() ? -1 : found->second;
}

void Gradients::add(int parameter, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  before_accumulation(parameter, false);
  take(parameter, gradient, current_pass().loss_scale);
}

void Gradients::add_slice(int parameter, Range elements, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  before_accumulation(parameter, false);
  placeholders_.put(parameter, owner_);
  if (!wanted_) return;
  announce_unseen_read(gradient);
  note_taken(parameter);
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor flat =
      gradient.to(weights_.user_meta(parameter).scalar_type()).contiguous().view({-1});
  const auto pieces = [&](Range range) { return part(flat, range.shifted(-elements.begin)); };
  queue_.add_slice(parameter, elements, pieces, loss_scale_ / current_pass().loss_scale, false);
}

bool Gradients::add_in_place(int parameter, const GradientQueue::Adder& adder) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  before_accumulation(parameter, false);
  const auto shaped = [&](const at::Tensor& sum, bool adding) {
    adder(weights_.unflatten(parameter, sum), adding);
  };
  if (in_backward_ || current_pass().loss_scale != loss_scale_ ||
      !queue_.add_in_place(parameter, shaped))
    return false;
  placeholders_.put(parameter, owner_);
  note_taken(parameter);
  return true;
}

void Gradients::set_loss_scale(double scale) {
  loss_scale_ = scale;
  shards_.reducer().set_loss_scale(scale);
}

void Gradients::before_accumulation(int parameter, bool is_user) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  if (!backward_end_.armed()) {
    ++passes_;
    backward_end_.arm([this, owner = owner_] {
      const Unintercepted plain_at_end;
      if (const auto alive = owner.lock()) send_taken();
    });
    take_assigned();
    if (!why_no_more_passes_.empty()) fail(std::exchange(why_no_more_passes_, {}));
  }
  if (!is_user) return;
  Slot& slot = slots_[parameter];
  if (slot.unstepped && !slot.kept.defined() && keeps_sum(parameter)) {
    fail("parameter '", weights_.name(parameter),
         "' got a post-accumulate hook after part of this step's gradient had gone to the shards, "
         "so the hook cannot see the sum; register it before the step's first backward pass, and "
         "before aliquot.load");
  }
  placeholders_.take_away(parameter);
  slot.accumulating = true;
  if (!slot.kept.defined()) return;
  weights_.user_tensor(parameter).mutable_grad() =
      slot.kept.is_same(slot.sent) ? slot.kept.clone() : slot.kept;
}

bool Gradients::keeps_sum(int parameter) const {
  return wanted_ && !in_backward_ && !weights_.is_non_local(parameter) &&
         post_acc_grad_hooks(weights_.user_tensor(parameter)) != nullptr;
}

void Gradients::take_or_keep(int parameter, const at::Tensor& gradient, double scale) {
  if (!keeps_sum(parameter)) return take(parameter, gradient, scale);
  announce_unseen_read(gradient);
  slots_[parameter].kept = gradient.detach();
  placeholders_.put(parameter, owner_);
  note_taken(parameter);
}

void Gradients::take_kept() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (slot.kept.is_same(slot.sent)) continue;
    const at::Tensor more = slot.sent.defined() ? slot.kept - slot.sent : slot.kept;
    take(parameter, loss_scale_ == 1 ? more : more * loss_scale_, loss_scale_);
    slot.sent = slot.kept;
  }
}

void Gradients::note_taken(int parameter) {
  any_taken_ = slots_[parameter].unstepped = true;
  slots_[parameter].reduced = false;
  ++changes_;
  faults_.note_gradient();
}

void Gradients::note_loss(const at::Tensor& loss) {
  if (current_pass().dry_run) return;
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  // Or a clearing from before this pass would be noticed later, and forget this loss.
  if (!in_backward_) notice_clears();
  faults_.note_loss(loss);
}

void Gradients::end_step() {
  const std::lock_guard lock(mutex_);
  any_taken_ = false;
  passes_ = 0;
  why_no_more_passes_.clear();
  faults_.reset();
}

void Gradients::mark_reduced() {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) slot.reduced = true;
  reduced_at_ = changes_;
  ++reductions_;
}

void Gradients::show(int parameter) {
  const std::lock_guard lock(mutex_);
  placeholders_.put(parameter, owner_);
}

void Gradients::forget_kept(int parameter) {
  const std::lock_guard lock(mutex_);
  slots_[parameter].kept = slots_[parameter].sent = at::Tensor();
}

void Gradients::clear_all() {
  const std::lock_guard lock(mutex_);
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    weights_.user_tensor(parameter).mutable_grad().reset();
  }
  flush();
}

void Gradients::after_accumulation(int parameter, bool is_user) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  if (!is_user) {
    const at::Tensor own = std::exchange(weights_.tensor(parameter).mutable_grad(), {});
    if (own.defined()) take(parameter, own, current_pass().loss_scale, false);
    return;
  }
  slots_[parameter].accumulating = false;
  const at::Tensor gradient = weights_.user_tensor(parameter).grad();
  if (gradient.defined()) {
    slots_[parameter].has_graph = slots_[parameter].has_graph || gradient.requires_grad();
    take_or_keep(parameter, gradient, current_pass().loss_scale);
  } else if (placeholders_.is_issued(parameter) && !slots_[parameter].kept.defined()) {
    placeholders_.put(parameter, owner_);
  }
}

void Gradients::take(int parameter, const at::Tensor& given, double scale, bool is_user) {
  const at::Tensor gradient = own_term_of(given);
  const at::Tensor& meta = is_user ? weights_.user_meta(parameter) : weights_.local_meta(parameter);
  if (gradient.sizes() != meta.sizes()) weights_.notice_raw_edits();
  const LocalShard& local_shard = shards_.local_shard(parameter);
  if (!local_shard.held) {
    weights_.user_tensor(parameter).mutable_grad().reset();
    fail("a gradient cannot be taken, as ", weights_.refusal(parameter));
  }
  placeholders_.put(parameter, owner_);
  if (!wanted_) return;
  const Format format = shards_.layout().parameters()[parameter].format;
  if (format == Format::kOther && is_half(format_of(meta.scalar_type()))) {
    fail(
        "parameter '", weights_.name(parameter),
        "' cannot be trained: as a frozen subclass of Parameter it was taken for packed codes, and "
        "has no master weight; unfreeze it before aliquot.prepare, and freeze it afterwards");
  }
  const bool in_pieces = weights_.residency().has_tiled_gradient(parameter) && is_tiled(gradient);
  if (!in_pieces) announce_unseen_read(gradient);
  const bool last = in_backward_ && in_backward_->before_gradient(parameter);
  note_taken(parameter);
  // Below autograd, results are detached, and views cost no tracking.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (in_pieces) {
    queue_.add_in_pieces(parameter, pieces_of(gradient, meta), loss_scale_ / scale, last);
  } else {
    at::Tensor dense = gradient.is_sparse() ? densify(gradient) : gradient;
    // A copy, so that the whole is not kept while the part waits.
    if (is_user && !local_shard.is_whole())
      dense = local_shard.take(dense).clone(at::MemoryFormat::Contiguous);
    if (dense.dtype() != meta.dtype()) dense = dense.to(meta.scalar_type());
    queue_.add(parameter, weights_.flatten(parameter, dense), loss_scale_ / scale,
               gradient.is_sparse() ? static_cast<int>(gradient.sparse_dim()) : 0, last);
  }
  if (in_backward_) in_backward_->after_gradient(parameter);
  if (on_queued_ && in_backward()) on_queued_(parameter);
}

void Gradients::resume(int parameter, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  if (!keeps_sum(parameter)) return take(parameter, gradient * loss_scale_, loss_scale_);
  const at::ScalarType type = weights_.user_meta(parameter).scalar_type();
  // A hook is shown an fp16 weight's gradient in fp32.
  take_or_keep(parameter, gradient.to(type == at::kHalf ? at::kFloat : type), 1);
}

void Gradients::before_clearing(int parameter) {
  Slot& slot = slots_[parameter];
  slot.unstepped = slot.reduced = slot.has_graph = false;
  why_no_more_passes_.clear();
  slot.kept = slot.sent = at::Tensor();
  faults_.forget_losses();
  if (!in_backward_) return;
  if (!in_backward_->is_pending(parameter)) return in_backward_->forget(parameter);
  for (int each = 0; each < weights_.count(); ++each) {
    if (in_backward_->is_pending(each)) placeholders_.put(each, owner_);
  }
  in_backward_->refuse("clearing or replacing a gradient");
}

void Gradients::notice_clears() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (!placeholders_.is_issued(parameter) || slot.accumulating ||
        placeholders_.is_placeholder(parameter, weights_.user_tensor(parameter).grad())) {
      continue;
    }
    before_clearing(parameter);
    placeholders_.revoke(parameter);
    slot.assigned.reset();
    ++changes_;
    if (wanted_) queue_.clear(parameter, false);
  }
}

void Gradients::take_assigned() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    // A user's hook threw, and left this parameter a gradient that adds to its earlier ones.
    const at::Tensor gradient = weights_.user_tensor(parameter).grad();
    if (std::exchange(slots_[parameter].accumulating, false) && gradient.defined()) {
      take_or_keep(parameter, gradient, loss_scale_);
    }
  }
  notice_clears();
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    const at::Tensor gradient = weights_.user_tensor(parameter).grad();
    auto& assigned = slots_[parameter].assigned;
    if (assigned && assigned->first.current_version() != assigned->second) {
      fail("the tensor that was assigned as the gradient of '", weights_.name(parameter),
           "' has changed since, but its value had already been summed; assign it to .grad again "
           "after each change");
    }
    if (!gradient.defined() || weights_.is_reshaped(parameter)) continue;
    if (placeholders_.is_placeholder(parameter, gradient) &&
        gradient.strides() == weights_.user_meta(parameter).strides()) {
      continue;
    }
    if (const auto tag = find_tag(gradient); tag && tag->gradient) {
      fail("the gradient of '", weights_.name(parameter),
           "' was set to a .grad that is another parameter's, transposed, or cleared since; assign "
           "a clone() of that");
    }
    announce_unseen_read(gradient);
    take_or_keep(parameter, gradient.detach().clone(), 1);
    const c10::VariableVersion& version = version_counter(gradient);
    if (version.enabled()) assigned.emplace(version, version.current_version());
  }
}

void Gradients::zero(int parameter, const at::Tensor& placeholder) {
  const std::lock_guard lock(mutex_);
  if (!wanted_ || !placeholders_.is_placeholder(parameter, placeholder)) return;
  before_clearing(parameter);
  ++changes_;
  queue_.clear(parameter, true);
}

void Gradients::announce_clears() {
  const std::lock_guard lock(mutex_);
  if (backward_end_.armed()) return;
  notice_clears();
  queue_.flush();
}

void Gradients::send_taken() {
  const std::lock_guard lock(mutex_);
  queue_.flush();
}

void Gradients::flush() {
  const std::lock_guard lock(mutex_);
  take_assigned();
  take_kept();
  queue_.flush();
}

void Gradients::finish(const std::string& call) {
  const std::lock_guard lock(mutex_);
  queue_.finish(call);
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    if (shards_.reducer().has(parameter) && !weights_.is_reshaped(parameter))
      placeholders_.put(parameter, owner_);
  }
}

void Gradients::drop(int parameter) {
  const std::lock_guard lock(mutex_);
  shards_.reducer().drop(parameter);
  weights_.user_tensor(parameter).mutable_grad().reset();
  notice_clears();
}

}  // namespace aliquot
