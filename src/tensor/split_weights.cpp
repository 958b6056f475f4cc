#include "tensor/split_weights.h"

#include <map>

#include "base/error.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

struct Teams {
  std::mutex mutex;
  /// Newest first, as a freed model may still be listed when another takes its address.
  std::vector<std::pair<const Binding*, std::shared_ptr<Team>>> entries;
};

Teams& enrolled_teams() {
  static auto* const kTeams = new Teams();
  return *kTeams;
}

/// An all-gathered copy of a weight for an operator to write. Where there is a master weight it is
/// fp32, so that what is written is not rounded on its way there.
class WholeDraft {
 public:
  WholeDraft(SplitWeight weight, const at::Tensor& view) : weight_(std::move(weight)) {
    Scattered& scattered = weight_.scattered;
    scattered.local = scattered.local.detach();
    memory_ = scattered.collect();
    widened_ = weight_.binding->traits().mixed && view.dtype() == memory_.dtype() &&
               at::isReducedFloatingType(memory_.scalar_type());
    if (widened_) memory_ = memory_.to(at::kFloat);
  }

  bool is_widened() const { return widened_; }

  at::Tensor view_like(const at::Tensor& view) const {
    return widened_ ? restride(memory_, Strided::of(view)) : on_storage(view, memory_.storage());
  }

  void keep() const {
    const at::NoGradGuard no_grad;
    const auto& [team, whole, split, local] = weight_.scattered;
    const at::Tensor part = team->take(restride(memory_.detach(), whole), split);
    if (widened_) {
      // Elements that were left alone keep the bits that only their master weights have.
      const at::Tensor changed = part != local;
      local.masked_scatter_(changed, part.masked_select(changed));
    } else {
      local.copy_(part);
    }
    weight_.note_write();
  }

 private:
  SplitWeight weight_;
  at::Tensor memory_;
  bool widened_ = false;
};

}  // namespace

std::shared_ptr<void> enrol(const Binding& binding, std::shared_ptr<Team> team) {
  Teams& teams = enrolled_teams();
  const std::lock_guard lock(teams.mutex);
  teams.entries.insert(teams.entries.begin(), {&binding, team});
  return {team.get(), [&teams, team](void*) {
            const std::lock_guard at_end(teams.mutex);
            std::erase_if(teams.entries, [&](const auto& entry) { return entry.second == team; });
          }};
}

std::shared_ptr<Team> team_of(const Binding& binding) {
  Teams& teams = enrolled_teams();
  const std::lock_guard lock(teams.mutex);
  for (const auto& [owner, team] : teams.entries) {
    if (owner == &binding) return team;
  }
  return nullptr;
}

std::optional<SplitWeight> SplitWeight::find(const at::Tensor& view) {
  const std::optional<Tag> tag = find_tag(view);
  if (!tag || !tag->hollow || tag->gradient) return std::nullopt;
  std::shared_ptr<Binding> binding = tag->owner.lock();
  std::shared_ptr<Team> team = binding ? team_of(*binding) : nullptr;
  const Split* split = team ? team->split_of(tag->parameter) : nullptr;
  if (split == nullptr || split->is_whole()) return std::nullopt;

  const at::Tensor& shown = binding->weights().shown(tag->parameter);
  at::Tensor local = binding->weights().tensor(tag->parameter);
  if (local.requires_grad() != shown.requires_grad())
    local.set_requires_grad(shown.requires_grad());
  if (!view.requires_grad()) local = without_history(local);
  const Strided whole = Strided::of(binding->weights().shown_form(tag->parameter));
  return SplitWeight{
      std::move(binding), tag->parameter, {std::move(team), whole, *split, std::move(local)}};
}

bool SplitWeight::can_bypass(const at::Tensor& view) const {
  if (!is_recorded(view)) return true;
  const at::Tensor& shown = binding->weights().shown(parameter);
  if (has_gradient_hooks(shown)) {
    return false;
  }
  if (view.is_same(shown)) return true;
  const NodePtr end = behind_views(view);
  return end && end == try_get_grad_accumulator(shown);
}

at::Tensor SplitWeight::gather(const at::Tensor& view) const {
  Scattered data = scattered;
  data.local = without_history(data.local);
  at::Tensor whole = on_storage(view, data.collect().storage());
  if (is_recorded(view)) {
    give_history(whole, data.team->node_before("WholeWeightBackward", view,
                                               [](Team&, auto& gradient) { return gradient; }));
  }
  return whole;
}

void SplitWeight::note_write() const {
  increment_version(binding->weights().shown(parameter));
}

void run_with_whole_weights(Call& call) {
  std::map<std::pair<const Binding*, int>, WholeDraft> drafts;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  bool widened = false;
  call.replace_operands([&](const Operand& operand) {
    const at::Tensor& tensor = operand.tensor;
    const std::optional<SplitWeight> weight = SplitWeight::find(tensor);
    if (!weight) return tensor;
    if (call.info.communicates()) {
      fail("parameter '", weight->binding->shards().layout().parameters()[weight->parameter].name,
           "' is split among the tensor-parallel ranks, so torch.distributed cannot send or fill "
           "it; give it a clone, or do this inside `with aliquot.gathered(model):`");
    }
    if (operand.usage < Usage::kUpdate) return weight->gather(tensor);
    TORCH_CHECK(!is_recorded(tensor),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    const WholeDraft& draft =
        drafts.try_emplace({weight->binding.get(), weight->parameter}, *weight, tensor)
            .first->second;
    widened = widened || draft.is_widened();
    return written.emplace_back(tensor, draft.view_like(tensor)).second;
  });
  if (widened) {
    call.replace_operands([&](const Operand& operand) {
      const at::Tensor& tensor = operand.tensor;
      const bool narrow =
          operand.usage < Usage::kUpdate && at::isReducedFloatingType(tensor.scalar_type());
      return narrow ? tensor.to(at::kFloat) : tensor;
    });
  }
  call.op.callBoxed(call.stack);
  for (const auto& [key, draft] : drafts) draft.keep();
  replace_tensors(call.results(), [&](size_t, const at::Tensor& tensor) {
    for (const auto& [original, copy] : written) {
      if (tensor.is_same(copy)) return original;
    }
    return tensor;
  });
}

}  // namespace aliquot
