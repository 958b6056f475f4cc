#include "activations/undo.h"

#include "graph/effects.h"
#include "graph/intercept.h"
#include "graph/storage.h"

namespace aliquot {

void Undo::note_object(const at::Tensor& tensor) {
  if (!is_plain(tensor) || !tensor.is_leaf() || tensor.is_inference() || find_tag(tensor)) return;
  const auto seen = seen_.find(address_of(tensor));
  if (seen != seen_.end() && !seen->second.contents.defined()) return;
  const Unintercepted plain;
  objects_.try_emplace(tensor.unsafeGetTensorImpl(),
                       Object{tensor, tensor.variable_data(), tensor.grad()});
}

void Undo::before(const OperatorCall& call, const Operands& operands) {
  if (const auto generator = generator_of(call.op, call.arguments())) {
    const auto is_it = [&](const auto& entry) { return entry.first == *generator; };
    if (std::none_of(generators_.begin(), generators_.end(), is_it)) {
      generators_.emplace_back(*generator, generator->get_state());
    }
  }
  for (const auto& [tensor, use] : operands.tensors) {
    if (use != Operands::Use::kRead) note_object(tensor);
    if (tensor.requires_grad()) note_object(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
    if (use == Operands::Use::kRead || seen_.contains(address_of(tensor)) || find_tag(tensor))
      continue;
    if (is_spared != nullptr && is_spared(tensor)) continue;
    const Unintercepted plain;
    seen_.emplace(address_of(tensor), Seen{tensor.storage().getWeakStorageImpl(),
                                           whole_storage(tensor.storage()).clone()});
  }
}

void Undo::after(const OperatorCall& call, const Operands& operands) {
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!operands.is_new(result)) return;
    seen_.emplace(address_of(result), Seen{result.storage().getWeakStorageImpl()});
  });
}

Undo::~Undo() {
  const Unintercepted plain;
  for (auto& [generator, state] : generators_) generator.set_state(state);
  for (const auto& [impl, object] : objects_) {
    if (!object.tensor.is_set_to(object.data)) object.tensor.set_data(object.data);
    if (object.tensor.requires_grad()) object.tensor.mutable_grad() = object.gradient;
  }
  for (const auto& [address, seen] : seen_) {
    const c10::Storage storage(seen.storage.lock());
    if (!storage || !seen.contents.defined() || storage.nbytes() < seen.contents.nbytes()) continue;
    whole_storage(storage).narrow(0, 0, seen.contents.numel()).copy_(seen.contents);
  }
}

}  // namespace aliquot
