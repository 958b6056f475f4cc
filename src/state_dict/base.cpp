#include "state_dict/base.h"

#include "checkpoint/base_files.h"
#include "model/agreement.h"
#include "state_dict/held_values.h"

namespace aliquot {
namespace {

struct Verdict {
  int parameter = 0;
  std::string checksum;
  std::string name;
  std::string bf16_checksum = {};

  auto fields() { return std::tie(parameter, checksum, name, bf16_checksum); }
};

using Judge = std::function<std::optional<Verdict>(int parameter, const Source& held)>;

/// Collective. The ranks take the parameters in turn, and all are given the verdicts. A judge that
/// throws, as for a file that cannot be read, gives none.
std::vector<Verdict> judge_in_turn(ShardedModel& model, const std::vector<int>& parameters,
                                   const std::string& call, const Judge& judge) {
  const Communicator& world = model.mesh()->world();
  std::vector<Verdict> own;
  for (int turn = 0; turn < std::ssize(parameters); ++turn) {
    const int parameter = parameters[turn];
    const at::Tensor held = model.mesh()->splits_model() ? model.full_weights(parameter, call)
                                                         : model.table().tensors[parameter];
    if (turn % world.size() != world.rank()) continue;
    try {
      const at::Tensor computing = held.to(model.table().tensors[parameter].scalar_type());
      if (auto verdict = judge(parameter, source_of_held(model.name(parameter), computing)))
        own.push_back(std::move(*verdict));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  std::vector<Verdict> all;
  for (auto& of_rank : model.shards().world_all_gather_object(call, own))
    std::ranges::move(of_rank, std::back_inserter(all));
  return all;
}

}  // namespace

Manifest::Base find_base(ShardedModel& model, const std::vector<StateEntry>& entries,
                         const BaseHints& hints) {
  std::vector<int> frozen;
  for (const StateEntry& entry : entries) {
    if (entry.parameter && !entry.trainable() && entry.tensor.numel() > 0)
      frozen.push_back(entry.index);
  }
  std::set<int> changed;
  for (const int parameter : frozen) {
    if (model.weights().has_changed(parameter)) changed.insert(parameter);
  }
  for (auto& of_rank : model.shards().world_all_gather_object(kSave, changed))
    changed.merge(of_rank);
  const auto locate = [&](int parameter, const Source& held) -> std::optional<Verdict> {
    const auto equal = [&](const Source& found, const std::string& name) -> std::optional<Verdict> {
      if (found.type.shape != held.type.shape) return std::nullopt;
      const std::string own = checksum_of_values(held);
      if (checksum_of_values(cast(found, scalar_type(held.type.dtype, held.name))) != own)
        return std::nullopt;
      return Verdict{parameter, own, name};
    };
    for (const std::string& name : entries[parameter].names) {
      if (const auto found = hints.found.find(name); found != hints.found.end())
        return equal(source_of(found->second), found->second.name);
      if (const auto made = hints.made.find(name); made != hints.made.end())
        return equal(source_of(name, made->second()), "");
      if (hints.rebuilt.contains(name) && !changed.contains(parameter))
        return Verdict{parameter, checksum_of_values(held), ""};
    }
    return std::nullopt;
  };
  const auto judge = [&](int parameter, const Source& held) {
    std::optional<Verdict> verdict = locate(parameter, held);
    if (verdict && held.type.dtype == "F32")
      verdict->bf16_checksum = checksum_of_values(cast(held, at::kBFloat16));
    return verdict;
  };
  Manifest::Base base{model.shards().world_all_gather_object(kSave, hints.path).front()};
  for (const Verdict& verdict : judge_in_turn(model, frozen, kSave, judge)) {
    const StateEntry& entry = entries[verdict.parameter];
    const TensorType type{dtype_name(entry.tensor.scalar_type(), entry.key()),
                          entry.tensor.sizes().vec()};
    base.tensors[entry.key()] = {type, verdict.checksum, verdict.bf16_checksum, verdict.name};
  }
  return base;
}

std::set<int> holding_base(ShardedModel& model, const std::vector<const Manifest::Entry*>& saved,
                           const Manifest::Base& base) {
  std::vector<int> left_out;
  for (int parameter = 0; parameter < model.table().size(); ++parameter) {
    if (base.tensors.contains(saved[parameter]->key())) left_out.push_back(parameter);
  }
  if (left_out.empty()) return {};
  const auto judge = [&](int parameter, const Source& held) -> std::optional<Verdict> {
    const Manifest::Base::Tensor& wanted = base.tensors.at(saved[parameter]->key());
    const bool rounded = held.type.dtype == "BF16" && !wanted.bf16_checksum.empty();
    const Source as_then = rounded ? held : cast(held, scalar_type(wanted.type.dtype, held.name));
    if (checksum_of_values(as_then) != (rounded ? wanted.bf16_checksum : wanted.checksum))
      return std::nullopt;
    return Verdict{parameter, "", ""};
  };
  std::set<int> holding;
  for (const Verdict& verdict : judge_in_turn(model, left_out, kLoad, judge))
    holding.insert(verdict.parameter);
  return holding;
}

}  // namespace aliquot
