#include "graph/undo.h"

#include "base/sizes.h"
#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {

void Undo::note_object(const at::Tensor& tensor) {
  if (!is_plain(tensor) || !tensor.is_leaf() || tensor.is_inference() || find_tag(tensor)) return;
  const at::Tensor* contents = contents_.lookup(tensor);
  if (contents != nullptr && !contents->defined()) return;
  const Unintercepted plain;
  objects_.try_emplace(tensor_id(tensor), Object{tensor, tensor.variable_data(), tensor.grad()});
}

void Undo::copy_contents(const c10::Storage& storage) {
  const Unintercepted plain;
  if (!contents_.contains(storage)) contents_.add(storage, whole_storage(storage).clone());
}

void Undo::guard(const at::Tensor& tensor) {
  if (!is_plain(tensor) || find_tag(tensor) || !has_data(tensor.storage())) return;
  const c10::Storage& storage = tensor.storage();
  if (storage.resizable() && !is_exposed(storage)) {
    guarded_.insert(storage.getWeakStorageImpl());
    return watch_storage(tensor, true);
  }
  // There may be a pointer already. A large storage may be a whole data set.
  constexpr int64_t kMostCopiedInAdvance = kMiB;
  if (std::cmp_less_equal(storage.nbytes(), kMostCopiedInAdvance)) copy_contents(storage);
}

void Undo::note_access(const RawAccess& access) {
  if (access.before && guarded_.contains(access.storage))
    contents_.add(access.storage, whole_storage(access.before));
}

void Undo::before(const Call& call, const Operands& operands) {
  const std::optional<at::Generator> generator = call.generator();
  const auto is_it = [&](const auto& entry) { return entry.first == *generator; };
  if (generator && std::ranges::none_of(generators_, is_it))
    generators_.emplace_back(*generator, generator->get_state());
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage != Usage::kRead) note_object(tensor);
    if (tensor.requires_grad()) note_object(base_of(tensor));
    if (usage == Usage::kRead || find_tag(tensor)) continue;
    if (is_spared_ == nullptr || !is_spared_(tensor)) copy_contents(tensor.storage());
  }
}

void Undo::after(const Call& call, const Operands& operands) {
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (operands.is_new(result)) contents_.add(result.storage());
  });
}

Undo::~Undo() {
  const Unintercepted plain;
  for (const WeakStorage& weak : guarded_) {
    if (const c10::Storage storage{weak.lock()}) stop_watching(storage);
  }
  for (auto& [generator, state] : generators_) generator.set_state(state);
  for (const auto& [impl, object] : objects_) {
    if (!object.tensor.is_set_to(object.data)) object.tensor.set_data(object.data);
    if (object.tensor.requires_grad()) object.tensor.mutable_grad() = object.gradient;
  }
  for (const auto& [weak, contents] : contents_) {
    const c10::Storage storage(weak.lock());
    if (!storage || !contents.defined() || storage.nbytes() < contents.nbytes()) continue;
    const at::Tensor now = whole_storage(storage).narrow(0, 0, contents.numel());
    // Memory that was borrowed, and that nothing wrote, may be read-only.
    if (storage.resizable() || !now.equal(contents)) now.copy_(contents);
  }
}

}  // namespace aliquot
