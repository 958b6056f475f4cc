#include "params/gradients.h"

#include <ATen/TensorOperators.h>

#include "dispatch/out_of_memory.h"
#include "internals/hooks.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/tensors.h"
#include "params/binding.h"
#include "precision/scaled_backward.h"
#include "precision/unscaled_hooks.h"

namespace aliquot {
namespace {

thread_local int rehearsals_here = 0;
std::atomic<int> rehearsals = 0;

/// An accelerator's backward pass runs on autograd's threads.
bool is_rehearsal(bool on_cpu) {
  return (on_cpu ? rehearsals_here : rehearsals.load()) > 0;
}

/// Rows that the gradient does not have become -0, and its own zeros +0. Sums keep that difference,
/// so an optimizer that wants a sparse gradient can be given exactly the rows that any rank had.
at::Tensor densify(const at::Tensor& sparse) {
  const at::Tensor merged = sparse.coalesce();
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& index : merged.indices().unbind()) indices.push_back(index);
  return merged.values().new_full(merged.sizes(), -0.0).index_put_(indices, merged.values() + 0.0);
}

}  // namespace

Gradients::Gradients(Shards& shards, Weights& weights, bool wanted)
    : shards_(shards),
      weights_(weights),
      wanted_(wanted),
      queue_(shards),
      slots_(weights.count()) {}

Gradients::Rehearsal::Rehearsal() {
  ++rehearsals;
  ++rehearsals_here;
}

Gradients::Rehearsal::~Rehearsal() {
  --rehearsals;
  --rehearsals_here;
}

Gradients::~Gradients() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    at::Tensor& gradient = weights_.shown(parameter).mutable_grad();
    if (is_stand_in(parameter, gradient)) gradient.reset();
  }
}

void Gradients::attach(const std::weak_ptr<Binding>& owner) {
  owner_ = owner;
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    hook(parameter, true);
    if (weights_.is_hollow(parameter)) hook(parameter, false);
  }
}

void Gradients::hook(int parameter, bool shown) {
  const at::Tensor& tensor = shown ? weights_.shown(parameter) : weights_.tensor(parameter);
  if (!(tensor.is_floating_point() || tensor.is_complex()) || tensor.is_inference()) return;
  const bool on_cpu = tensor.is_cpu();
  const bool trainable = tensor.requires_grad();
  tensor.set_requires_grad(true);
  auto node = grad_accumulator(tensor);
  tensor.set_requires_grad(trainable);
  // On the node, since a tensor has one slot for a post-accumulate hook, and that is the user's.
  node->add_pre_hook(
      pre_hook([this, owner = owner_, parameter, shown, on_cpu](const TensorList& gradients) {
        if (is_rehearsal(on_cpu)) return TensorList(1);
        const auto alive = owner.lock();
        if (!alive) return gradients;
        before_accumulation(parameter, shown);
        const double scale = backward_scale();
        const bool scaled = keeps_sum(parameter) && (scale != 1 || alive->traits().loss_scaled);
        if (!scaled) return gradients;
        // Or a hook could not assign the fp32 gradient that it is shown.
        weights_.shown(parameter).set_grad_dtype(std::nullopt);
        return TensorList{unscale(gradients[0], scale)};
      }));
  node->add_post_hook(post_hook([this, owner = owner_, parameter, shown, on_cpu] {
    if (const auto alive = owner.lock(); alive && !is_rehearsal(on_cpu))
      after_accumulation(parameter, shown);
  }));
  nodes_.emplace(node.get(), weights_.is_hollow(parameter) ? -1 : parameter);
  // The tensor holds the node weakly, and the hooks would go with it.
  slots_[parameter].accumulators.push_back(std::make_shared<decltype(node)>(std::move(node)));
}

int Gradients::unwatched(torch::autograd::Node* accumulator) const {
  const auto found = nodes_.find(accumulator);
  if (found == nodes_.end() || found->second < 0 || !wanted_) return -1;
  const at::Tensor& tensor = weights_.shown(found->second);
  const bool watched = accumulator->pre_hooks().size() + accumulator->post_hooks().size() > 2 ||
                       has_gradient_hooks(tensor);
  return watched || !tensor.requires_grad() ? -1 : found->second;
}

void Gradients::add(int parameter, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  before_accumulation(parameter, false);
  take(parameter, gradient, backward_scale());
}

bool Gradients::add_in_place(int parameter, const GradientQueue::Adder& adder) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  before_accumulation(parameter, false);
  const auto shaped = [&](const at::Tensor& sum, bool adding) {
    adder(weights_.unflatten(parameter, sum), adding);
  };
  if (handover_ || backward_scale() != loss_scale_ || !queue_.add_in_place(parameter, shaped))
    return false;
  put_stand_in(parameter);
  note_taken(parameter);
  return true;
}

void Gradients::set_loss_scale(double scale) {
  loss_scale_ = scale;
  shards_.reducer().set_loss_scale(scale);
}

std::string Gradients::refusal(int parameter) const {
  const std::string& name = shards_.layout().parameters()[parameter].name;
  if (!wanted_) {
    return concat(
        "the gradient of '", name,
        "' is not kept, as its model was prepared with no optimizer; pass the optimizer to "
        "aliquot.prepare");
  }
  return concat(
      "the gradient of '", name,
      "' is divided among the ranks, so .grad cannot be read or changed. In place of "
      "clip_grad_norm_, pass max_grad_norm= to aliquot.prepare; in place of a GradScaler, pass "
      "precision=\"fp16\". aliquot.grad_norm(model) and aliquot.full_grad(model, name) read "
      "gradients. "
      "An optimizer must be passed to aliquot.prepare");
}

bool Gradients::is_stand_in(int parameter, const at::Tensor& gradient) const {
  return lies_in(gradient, slots_[parameter].stand_in);
}

void Gradients::put_stand_in(int parameter) {
  c10::Storage& storage = slots_[parameter].stand_in;
  const at::Tensor& form = weights_.shown_form(parameter);
  if (!storage) {
    storage = new_storage(static_cast<int64_t>(form.nbytes()), form.device());
    tag_storage(storage, {owner_, parameter, true});
    lock_storage(storage, refusal(parameter));
  }
  at::Tensor& gradient = weights_.shown(parameter).mutable_grad();
  if (!is_stand_in(parameter, gradient)) gradient = view_storage(storage, form.scalar_type(), form);
}

void Gradients::before_accumulation(int parameter, bool shown) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  const bool first = backward_end_.arm([this, owner = owner_] {
    if (const auto alive = owner.lock()) {
      const std::lock_guard at_end(mutex_);
      const Unintercepted plain_at_end;
      queue_.flush();
    }
  });
  if (first) take_assigned();
  if (!shown) return;
  Slot& slot = slots_[parameter];
  if (slot.unstepped && !slot.kept.defined() && keeps_sum(parameter)) {
    fail("parameter '", shards_.layout().parameters()[parameter].name,
         "' got a post-accumulate hook after part of this step's gradient had gone to the shards, "
         "so the hook cannot see the sum; register it before the step's first backward pass, and "
         "before aliquot.load");
  }
  at::Tensor& gradient = weights_.shown(parameter).mutable_grad();
  if (is_stand_in(parameter, gradient)) gradient.reset();
  slot.accumulating = true;
  if (slot.kept.defined()) gradient = slot.kept.is_same(slot.sent) ? slot.kept.clone() : slot.kept;
}

bool Gradients::keeps_sum(int parameter) const {
  return wanted_ && !handover_ && !weights_.is_hollow(parameter) &&
         post_acc_grad_hooks(weights_.shown(parameter)) != nullptr;
}

void Gradients::take_or_keep(int parameter, const at::Tensor& gradient, double scale) {
  if (!keeps_sum(parameter)) return take(parameter, gradient, scale);
  slots_[parameter].kept = gradient.detach();
  put_stand_in(parameter);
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
  ++changes_;
  out_of_memory_at_take_ = out_of_memory_count();
  abandoned_ = false;
}

void Gradients::note_loss(const at::Tensor& loss) {
  if (is_rehearsal(loss.is_cpu())) return;
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  // Or a clearing from before this pass would be noticed later, and forget this loss.
  if (!handover_) notice_clears();
  const at::Tensor finite = loss.isfinite().all();
  losses_finite_ = losses_finite_.defined() ? losses_finite_.logical_and(finite) : finite;
}

bool Gradients::losses_were_finite() const {
  return !losses_finite_.defined() || losses_finite_.item<bool>();
}

void Gradients::end_step() {
  const std::lock_guard lock(mutex_);
  any_taken_ = abandoned_ = false;
  losses_finite_ = at::Tensor();
  out_of_memory_at_step_ = out_of_memory_at_take_ = out_of_memory_count();
}

Gradients::OutOfMemory Gradients::out_of_memory() const {
  return {out_of_memory_count() != out_of_memory_at_step_, abandoned_};
}

void Gradients::note_zero_grad() {
  abandoned_ = out_of_memory_count() != out_of_memory_at_take_;
}

void Gradients::clear_all() {
  const std::lock_guard lock(mutex_);
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    weights_.shown(parameter).mutable_grad().reset();
  }
  flush();
}

void Gradients::after_accumulation(int parameter, bool shown) {
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  if (!shown) {
    const at::Tensor own = std::exchange(weights_.tensor(parameter).mutable_grad(), {});
    if (own.defined()) take(parameter, own, backward_scale(), false);
    return;
  }
  slots_[parameter].accumulating = false;
  const at::Tensor gradient = weights_.shown(parameter).grad();
  if (gradient.defined()) {
    take_or_keep(parameter, gradient, backward_scale());
  } else if (slots_[parameter].stand_in && !slots_[parameter].kept.defined()) {
    put_stand_in(parameter);
  }
}

void Gradients::take(int parameter, const at::Tensor& gradient, double scale, bool shown) {
  const at::Tensor& form = shown ? weights_.shown_form(parameter) : weights_.form(parameter);
  if (gradient.sizes() != form.sizes()) weights_.notice_raw_edits();
  const Portion& portion = shards_.portion(parameter);
  if (!portion.held) {
    weights_.shown(parameter).mutable_grad().reset();
    fail("a gradient cannot be taken, as ", weights_.refusal(parameter));
  }
  put_stand_in(parameter);
  if (!wanted_) return;
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  if (entry.format == Format::kOther && is_half(format_of(form.scalar_type()))) {
    fail(
        "parameter '", entry.name,
        "' cannot be trained: as a frozen subclass of Parameter it was taken for packed codes, and "
        "has no master weight; unfreeze it before aliquot.prepare, and freeze it afterwards");
  }
  const bool last = handover_ && handover_->hand_over(parameter);
  note_taken(parameter);
  const at::NoGradGuard no_grad;
  at::Tensor dense = gradient.is_sparse() ? densify(gradient) : gradient.detach();
  // A copy, so that the whole is not kept while the part waits.
  if (shown && !portion.is_whole()) dense = portion.take(dense).clone(at::MemoryFormat::Contiguous);
  queue_.add(parameter, weights_.flatten(parameter, dense.to(form.scalar_type())),
             loss_scale_ / scale,
             gradient.is_sparse() ? static_cast<int>(gradient.sparse_dim()) : 0, last);
}

void Gradients::resume(int parameter, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  if (!keeps_sum(parameter)) return take(parameter, gradient * loss_scale_, loss_scale_);
  const at::ScalarType type = weights_.shown_form(parameter).scalar_type();
  // A hook is shown an fp16 weight's gradient in fp32.
  take_or_keep(parameter, gradient.to(type == at::kHalf ? at::kFloat : type), 1);
}

void Gradients::before_clearing(int parameter) {
  Slot& slot = slots_[parameter];
  slot.unstepped = false;
  slot.kept = slot.sent = losses_finite_ = at::Tensor();
  if (!handover_) return;
  if (!handover_->is_pending(parameter)) return handover_->forget(parameter);
  for (int each = 0; each < weights_.count(); ++each) {
    if (handover_->is_pending(each)) put_stand_in(each);
  }
  handover_->refuse("clearing or replacing a gradient");
}

void Gradients::notice_clears() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (!slot.stand_in || slot.accumulating ||
        is_stand_in(parameter, weights_.shown(parameter).grad())) {
      continue;
    }
    before_clearing(parameter);
    slot.stand_in = {};
    slot.assigned.reset();
    ++changes_;
    if (wanted_) queue_.clear(parameter, false);
  }
}

void Gradients::take_assigned() {
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    // A user's hook threw, and left this one with a gradient that adds to the rest.
    const at::Tensor gradient = weights_.shown(parameter).grad();
    if (std::exchange(slots_[parameter].accumulating, false) && gradient.defined()) {
      take_or_keep(parameter, gradient, loss_scale_);
    }
  }
  notice_clears();
  for (int parameter = 0; parameter < weights_.count(); ++parameter) {
    const at::Tensor gradient = weights_.shown(parameter).grad();
    auto& assigned = slots_[parameter].assigned;
    if (assigned && assigned->first.current_version() != assigned->second) {
      fail("the tensor that was assigned as the gradient of '",
           shards_.layout().parameters()[parameter].name,
           "' has changed since, but its value had already been summed; assign it to .grad again "
           "after each change");
    }
    if (!gradient.defined() || is_stand_in(parameter, gradient)) continue;
    take_or_keep(parameter, gradient.detach().clone(), 1);
    const c10::VariableVersion& version = version_counter(gradient);
    if (version.enabled()) assigned.emplace(version, version.current_version());
  }
}

void Gradients::zero(int parameter, const at::Tensor& stand_in) {
  const std::lock_guard lock(mutex_);
  if (!wanted_ || !is_stand_in(parameter, stand_in)) return;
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
    if (shards_.reducer().has(parameter)) put_stand_in(parameter);
  }
}

void Gradients::drop(int parameter) {
  const std::lock_guard lock(mutex_);
  shards_.reducer().drop(parameter);
  weights_.shown(parameter).mutable_grad().reset();
  notice_clears();
}

}  // namespace aliquot
