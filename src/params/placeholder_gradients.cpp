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
    const at::ScalarType type = placeholder_type(meta);
    // Or `p.grad = p.grad * 2` would be refused.
    if (type != meta.scalar_type()) tensors_.user_tensor(parameter).set_grad_dtype(std::nullopt);
    const c10::Storage storage = new_storage(span_bytes(meta, type), meta.device());
    describe_storage(storage, Tag{owner, parameter, true});
    lock_storage(storage, refusal(parameter));
    slot.original = view_storage(storage, type, meta);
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
      kept_ ? "divided among the ranks, and this code reads its memory directly, as a kernel or a "
              "compiled graph does, or runs on a thread that has not called the model. Give it "
              ".grad.clone(), and write the result back with copy_"
            : "not kept, as its model was prepared with no optimizer; pass the optimizer to "
              "aliquot.prepare");
}

}  // namespace aliquot
