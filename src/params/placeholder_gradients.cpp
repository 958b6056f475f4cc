#include "params/placeholder_gradients.h"

#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {

PlaceholderGradients::~PlaceholderGradients() {
  for (int parameter = 0; parameter < tensors_.count(); ++parameter) take_away(parameter);
}

void PlaceholderGradients::put(int parameter, const std::weak_ptr<ShardedParams>& owner) {
  const Unintercepted plain;
  Slot& slot = slots_[parameter];
  if (!slot.issued && (!slot.original.defined() || !slot.original.storage().unique())) {
    const at::Tensor& meta = tensors_.user_meta(parameter);
    const c10::Storage storage = new_storage(static_cast<int64_t>(meta.nbytes()), meta.device());
    describe_storage(storage, Tag{owner, parameter, true});
    lock_storage(storage, refusal(parameter));
    slot.original = view_storage(storage, meta.scalar_type(), meta);
  }
  slot.issued = true;
  at::Tensor& gradient = tensors_.user_tensor(parameter).mutable_grad();
  if (!is_placeholder(parameter, gradient)) gradient = slot.original.tensor_data();
}

void PlaceholderGradients::take_away(int parameter) {
  at::Tensor& gradient = tensors_.user_tensor(parameter).mutable_grad();
  if (is_placeholder(parameter, gradient)) gradient.reset();
}

bool PlaceholderGradients::is_placeholder(int parameter, const at::Tensor& gradient) const {
  return is_issued(parameter) && lies_in(gradient, slots_[parameter].original.storage());
}

std::string PlaceholderGradients::refusal(int parameter) const {
  return concat(
      "the gradient of '", tensors_.name(parameter), "' is ",
      kept_ ? "divided among the ranks, so .grad cannot be read or changed. In place of "
              "clip_grad_norm_, pass max_grad_norm= to aliquot.prepare; in place of a GradScaler, "
              "pass precision=\"fp16\". aliquot.grad_norm(model) and aliquot.full_grad(model, "
              "name) read gradients. An optimizer must be passed to aliquot.prepare"
            : "not kept, as its model was prepared with no optimizer; pass the optimizer to "
              "aliquot.prepare");
}

}  // namespace aliquot
