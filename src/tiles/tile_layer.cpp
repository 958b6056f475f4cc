// The layer that sends operators to their rules. It decides above autograd, like every layer, and
// the rule runs below it, as the operator's kernel.
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "base/error.h"
#include "base/process_wide.h"
#include "internals/backward.h"
#include "params/sharded_params.h"
#include "tiles/leaf.h"
#include "tiles/rewrites.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/tiler.h"

namespace aliquot::tiles {
namespace {

/// What a call on this thread passes down to its kernel, or to the operators that it calls.
struct Handover {
  std::shared_ptr<Workspace> workspace = nullptr;
  /// Set if the operators inside a decomposed one are to be judged as it would be.
  std::shared_ptr<Tiler> tiler = nullptr;
  bool in_pass = false;
  /// It was given a tiled tensor.
  bool tiled = false;
  bool decomposes = false;
  /// It only allocates, and a kernel that takes pointers may be about to fill the result.
  bool bare = false;
  /// Set while autocast prepares a call that computes with this one's weights.
  std::shared_ptr<Tiler> autocasts_for = nullptr;

  /// The operands of a decomposed operator that are split.
  std::vector<SharedShape> shared = {};

  int64_t largest_whole() const {
    int64_t largest = tiler ? tiler->largest_whole(in_pass) : workspace->tile_bytes;
    // Or it would be filled by gathering those.
    for (const SharedShape& each : shared)
      largest = std::min(largest, c10::multiply_integers(each.sizes) - 1);
    return largest;
  }
};
thread_local const Handover* handover = nullptr;
thread_local int64_t rules_run = 0;

void hand_over(const Handover& given, Call& call, const Next& next) {
  const auto restore = c10::make_scope_exit([outer = handover] { handover = outer; });
  handover = &given;
  next(call);
}

void run_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::shared_ptr<Workspace> workspace = handover->workspace;
  const Session session(workspace, op.operator_name().name, handover->largest_whole());
  const size_t count = op.schema().arguments().size();
  RuleCall call(op, Arguments(*stack).last(count));
  call.outer = handover->shared;
  const Rule rule = rule_for(info_of(op).tiling);
  const bool has_out = std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out);
  Results results = rule.divide != nullptr && (!has_out || rule.divide == pointwise)
                        ? rule.divide(call)
                        : Results();
  ++rules_run;
  if (results) ++workspace->divided_operators;
  if (!results) results = run_whole(call);
  keep_leaves();
  torch::jit::drop(*stack, count);
  std::ranges::move(*results, std::back_inserter(*stack));
}

/// Makes `run_rule` the kernel of this call, and of no other.
void redirect(Call& call) {
  struct Redirected : ProcessState {
    std::unordered_set<const c10::OperatorName*> operators;
  };
  auto& redirected = process_wide<Redirected>();
  const std::lock_guard lock(redirected.mutex);
  if (redirected.operators.insert(&call.op.operator_name()).second) {
    // Never destroyed, which would take the kernel away again.
    [[maybe_unused]] const auto* kept =
        new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
            call.op.operator_name(), kTilingKey,
            c10::KernelFunction::makeFromBoxedFunction<&run_rule>(), std::nullopt, nullptr,
            "aliquot's tiled tensors"));
  }
  call.keys = call.keys.add(kTilingKey).remove(c10::DispatchKey::BackendSelect);
}

std::shared_ptr<Workspace> workspace_in(const Call& call) {
  std::shared_ptr<Workspace> found;
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    if (!found) found = workspace_of(tensor);
    if (const auto params = found ? nullptr : owner_if_tiled(tensor))
      found = Tiler::workspace_of(*params);
  });
  return found;
}

/// For code that takes pointers, such as a custom operator's or a collective's.
void untile_within_budget(const at::Tensor& tensor, const std::string& user, int64_t copies = 1) {
  const std::shared_ptr<Workspace> workspace = workspace_of(tensor);
  if (!workspace) return;
  const Session session(workspace, user);
  workspace->require(copies * static_cast<int64_t>(tensor.storage().nbytes()), [&] {
    return concat(*Session::origin(), " cannot be divided, is given a tensor of shape ",
                  tensor.sizes());
  });
  untile(tensor);
}

/// For a composite operator that takes pointers to its operands, or to tensors of its own.
void run_on_whole_copies(Call& call, const Next& next) {
  replace_tensors(call.rewrite(), [&](size_t, const at::Tensor& tensor) {
    if (!is_tiled(tensor)) return tensor;
    at::Tensor copy = tensor.clone();
    // With a sorted copy, and its indices.
    untile_within_budget(copy, call.name(), /*copies=*/5);
    return copy;
  });
  const HiddenFrom untiled(Place::kTiles);
  next(call);
}

/// Empty if the call has no rule.
std::optional<Demand> demand_of(const Call& call) {
  const Rule rule = rule_for(call.info.tiling);
  if (rule.demand == nullptr || !std::ranges::all_of(call.operands(), is_plain, &Operand::tensor))
    return std::nullopt;
  return rule.demand(RuleCall(call.op, call.arguments()));
}

void run_undivided(Call& call, const Next& next, Workspace& workspace, Demand demand) {
  workspace.leave_room(demand.result + demand.scratch);
  if (call.info.tiling != TilingRule::kNone) return next.opaque(call);
  // The kernel may take them from the stack.
  const c10::SmallVector<c10::IValue, 8> arguments(call.arguments().begin(),
                                                   call.arguments().end());
  run_or_refuse(workspace, RuleCall(call.op, arguments), [&] { next.opaque(call); });
}

class TileLayer final : public Layer {
 public:
  TileLayer() : Layer(Place::kTiles) {}

  void run(Call& call, const Next& next) override {
    if (Tiler::is_in_forked_child()) return next.ignore(call);
    const std::shared_ptr<Workspace> tiled = call.has_descriptors() ? workspace_in(call) : nullptr;
    if (tiled && run_as_other_operators(call)) return;
    if (call.is_primitive() && !call.keys.has_any(kWrapperKeys))
      return run_primitive(call, next, tiled);
    if (call.keys.has_any(c10::autocast_dispatch_keyset) && call.info.cast != CastRule::kNone)
      return hand_over({.autocasts_for = tiler_at_work(call)}, call, next);
    if (call.info.tiling == TilingRule::kReadsMemory) return run_on_whole_copies(call, next);
    if (call.name() == "aten::_unsafe_view" || call.name() == "aten::detach")
      return run_alias(call, next);
    call.info.is_view && !call.info.is_composite ? next.ignore(call) : next(call);
  }

  void before_unseen_read(const at::Tensor& tensor) override {
    untile_within_budget(tensor, "code that reads memory directly");
  }

  void before_unseen_write(const at::Tensor& tensor) override {
    if (!any_leaves() || Tiler::is_in_forked_child() || !tensor.has_storage()) return;
    preserve_leaves([&](const at::Tensor& read) { return lies_in(read, storage_of(tensor)); });
  }

  at::Tensor own_term_of(const at::Tensor& gradient) override {
    const std::shared_ptr<Workspace> workspace = workspace_of(gradient);
    if (!workspace || !workspace->context) return gradient;
    const Session session(workspace, "taking a gradient");
    const NodePtr term = node_of(gradient)->sharding.term;
    return term ? tensor_of(term, strides_like(gradient.sizes(), gradient)) : gradient;
  }

  void before_weights_change() override {
    if (any_leaves())
      preserve_leaves([](const at::Tensor& read) { return find_tag(read).has_value(); });
  }

 private:
  /// Unlike views, the results of `detach` and `_unsafe_view` do not keep their operand alive.
  static void run_alias(Call& call, const Next& next) {
    // A weight's gradient is held for as long as its reduction takes.
    const std::shared_ptr<Tiler> tiler = in_backward() ? nullptr : Tiler::of(call).first;
    next.ignore(call);
    if (tiler) tiler->follow_alias(call.results()[0].toTensor());
  }

  /// Whether a call on ordinary tensors is to be divided.
  static bool is_too_large(Demand demand, const Handover& own) {
    const bool inside = handover != nullptr && handover->decomposes;
    if (inside && handover->tiled) return demand.result > own.largest_whole();
    if ((!own.tiler || own.bare) && demand.result + demand.scratch <= own.workspace->largest_bare())
      return false;
    return !own.tiler || own.tiler->divides(demand, own.in_pass);
  }

  static Handover handover_for(const Call& call, const std::shared_ptr<Workspace>& tiled) {
    const bool inside = handover != nullptr && handover->decomposes;
    Handover own = inside ? *handover : Handover();
    if (!inside) std::tie(own.tiler, own.in_pass) = Tiler::of(call);
    if (own.tiler) own.workspace = own.tiler->workspace();
    if (tiled) own.workspace = tiled;
    // The loss of an evaluation makes tensors of its own, such as one-hot labels.
    if (!own.workspace && std::ranges::none_of(call.operands(), [](const Operand& each) {
          return each.tag.has_value();
        })) {
      if (const auto tiler = Tiler::with_tiled_results()) own.workspace = tiler->workspace();
    }
    if (!inside) own.bare = call.info.cost == CostRule::kAllocation;
    own.tiled = own.tiled || tiled != nullptr;
    own.decomposes = call.info.tiling == TilingRule::kDecomposes;
    if (own.decomposes && tiled)
      std::ranges::move(shared_shapes(call.arguments()), std::back_inserter(own.shared));
    return own;
  }

  void run_primitive(Call& call, const Next& next, const std::shared_ptr<Workspace>& tiled) {
    for (size_t i = 0; call.info.is_mutable && i < call.operands().size(); ++i) {
      if (call.operands()[i].is_written()) before_unseen_write(call.operands()[i].tensor);
    }
    // These two ask about memory, of which a tiled tensor has none.
    if (tiled && call.name() == "aten::is_pinned") return call.finish({false});
    if (tiled && call.name() == "aten::record_stream") return call.finish({});
    if (call.info.tiling == TilingRule::kMetadata) return next.opaque(call);
    const Handover own = handover_for(call, tiled);
    // A clone is the program's own, as a backup or another model's weight is.
    const bool may_derive = !own.tiler && !call.info.is_mutable && call.name() != "aten::clone";
    const auto source =
        may_derive ? Tiler::with_weight_in(call) : std::pair<std::shared_ptr<Tiler>, WeightUse>();
    own.workspace ? run_in_workspace(call, next, own, tiled != nullptr) : next.opaque(call);
    if (!source.first) return;
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      source.first->follow_copy(result, source.second);
    });
  }

  static void run_in_workspace(Call& call, const Next& next, const Handover& own, bool tiled) {
    if (const auto [params, parameter] = call.first_weight(); params != nullptr)
      own.workspace->progress.note_weight(
          const_cast<ShardedParams*>(params)->weights().name(parameter));

    // What the program makes of a tiled weight alone, such as a backup, is its own data.
    const bool copies_weight = tiled && !own.tiler && handover == nullptr &&
                               std::ranges::none_of(call.operands(), is_tiled, &Operand::tensor);
    const bool in_evaluation = own.tiler && !own.in_pass && own.tiler->ceiling;
    std::optional<Meter::Enforced> enforced;
    if (in_evaluation) enforced.emplace(&*own.tiler->ceiling);
    const std::optional<Demand> demand = tiled ? std::nullopt : demand_of(call);
    if (own.decomposes) {
      hand_over(own, call, next);
    } else if (tiled ? call.can_be_tiled() : demand && is_too_large(*demand, own)) {
      redirect(call);
      hand_over(own, call, next);
    } else {
      for (const Operand& operand : call.operands())
        untile_within_budget(operand.tensor, call.name());
      run_undivided(call, next, *own.workspace, demand.value_or(Demand()));
    }
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      if (own.tiler) own.tiler->follow(call, result, own.in_pass);
      if (copies_weight) untile(result);
    });
  }
};

}  // namespace

std::shared_ptr<Tiler> tiler_at_work(const Call& call) {
  if (handover != nullptr && handover->autocasts_for) return handover->autocasts_for;
  const bool computes = call.info.cost != CostRule::kMemoryBound ||
                        call.info.cast != CastRule::kNone || call.info.has_statistics;
  return computes ? Tiler::with_weight_in(call).first : nullptr;
}

at::Tensor split_copy(const std::shared_ptr<Tiler>& tiler, const at::Tensor& tensor,
                      const Split& split) {
  const std::shared_ptr<Workspace>& workspace = tiler->workspace();
  tiler->evaluates_shared = !c10::GradMode::is_enabled();
  const Handover given{.workspace = workspace,
                       .tiler = tiler,
                       .in_pass = c10::GradMode::is_enabled(),
                       .tiled = true,
                       .decomposes = true,
                       .shared = {{Shape(tensor.sizes()), {workspace->context, split}}}};
  const auto restore = c10::make_scope_exit([outer = handover] { handover = outer; });
  handover = &given;
  return tensor.clone();
}

int64_t divided_operators() {
  return rules_run;
}

Layer& tile_layer() {
  return process_layer<TileLayer>();
}

}  // namespace aliquot::tiles
