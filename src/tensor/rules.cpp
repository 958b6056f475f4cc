#include "tensor/rules.h"

#include "tensor/bypass.h"
#include "tensor/facade.h"
#include "tensor/parallel.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

std::optional<Scattered> usable_part(const at::Tensor& tensor) {
  if (!tensor.defined()) return std::nullopt;
  if (const Scattered* scattered = behind_facade(tensor)) return *scattered;
  std::optional<SplitWeight> weight = SplitWeight::find(tensor);
  if (!weight || !weight->can_bypass(tensor)) return std::nullopt;
  return std::move(weight->scattered);
}

}  // namespace

at::Tensor whole_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  make_whole(tensor);
  const std::optional<SplitWeight> weight = SplitWeight::find(tensor);
  return weight ? weight->gather(tensor) : tensor;
}

SplitCall::SplitCall(Call& call)
    : call_(call), arguments_(call.arguments().begin(), call.arguments().end()) {}

std::string_view SplitCall::name() const {
  return std::string_view(call_.name()).substr(std::size("aten::") - 1);
}

at::Tensor SplitCall::tensor(size_t position) const {
  return given(position).isTensor() ? given(position).toTensor() : at::Tensor();
}

c10::IValue SplitCall::given(std::string_view name) const {
  const std::optional<int> position = call_.op.schema().argumentIndexWithName(name);
  return position ? call_.arguments()[*position] : c10::IValue();
}

std::optional<Split> SplitCall::split_of(const at::Tensor& tensor) {
  const std::optional<Scattered> scattered = usable_part(tensor);
  std::optional<Window> window = scattered ? scattered->window(tensor) : std::nullopt;
  if (!scattered || !window) return std::nullopt;
  if (!team_) team_ = scattered->team;
  if (team_->size() != scattered->team->size()) return std::nullopt;
  return std::move(window->split);
}

at::Tensor SplitCall::fit(const at::Tensor& tensor, const Split& split) {
  if (split.dim < 0 || tensor.size(split.dim) == 1) return team_->share(whole_of(tensor));
  if (tensor.size(split.dim) != total_length(split)) return {};
  const std::optional<Scattered> scattered = usable_part(tensor);
  const std::optional<Window> window = scattered ? scattered->window(tensor) : std::nullopt;
  if (!scattered || !window || window->split != split) return team_->take(whole_of(tensor), split);
  // A write must reach the local shard's own history, from which the full tensor's is then rebuilt.
  const bool written = call_.op.schema().is_mutable() && tensor.is_same(this->tensor(0));
  return written ? scattered->part(tensor)
                 : part_in_place_of(tensor, scattered->part(tensor), split, team_);
}

bool SplitCall::fit(size_t position, const Split& split) {
  if (!tensor(position).defined()) return true;
  const at::Tensor fitted = fit(tensor(position), split);
  set(position, fitted);
  return fitted.defined();
}

torch::jit::Stack SplitCall::run() const {
  torch::jit::Stack stack = arguments_;
  call_.op.callBoxed(stack);
  return stack;
}

at::Tensor SplitCall::present(const at::Tensor& local, const Split& split,
                              const std::optional<DimOrder>& order) const {
  return make_facade(team_, local, split, order ? *order : contiguous_order(local.dim()));
}

bool SplitCall::finish(torch::jit::Stack results) const {
  call_.finish(std::move(results));
  return true;
}

}  // namespace aliquot
