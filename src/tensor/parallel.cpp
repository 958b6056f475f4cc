// Takes the operators that meet split tensors, and chooses how each of them runs.
#include "tensor/parallel.h"

#include <c10/util/ScopeExit.h>

#include <sstream>
#include <unordered_map>

#include "base/error.h"
#include "dispatch/diversion.h"
#include "dispatch/effects.h"
#include "internals/nodes.h"
#include "tensor/facade.h"
#include "tensor/rules.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

struct SplitTreatment {
  SplitRule rule = nullptr;
  /// It touches no data itself, and the operators that it calls have rules.
  bool decomposes = false;
  /// A view that is taken on the way to the tensor's memory, as by printing, NumPy and tolist.
  bool reveals = false;
};

SplitTreatment treatment_of(const c10::OperatorHandle& op) {
  static const auto* const kTable = [] {
    auto* table = new std::unordered_map<std::string, SplitTreatment>();
    const auto add = [&](SplitTreatment treatment, const char* names) {
      std::istringstream words(names);
      for (std::string name; words >> name;) (*table)["aten::" + name] = treatment;
    };
    add({split_product}, "linear matmul mm bmm addmm baddbmm");
    add({split_attention}, "scaled_dot_product_attention");
    add({split_embedding}, "embedding");
    add({split_renorm}, "embedding_renorm_");
    add({split_cross_entropy}, "cross_entropy_loss");
    add({split_native_dropout}, "native_dropout");
    add({split_norm}, "layer_norm rms_norm");
    add({split_concatenation}, "cat stack");
    add({split_along},
        "softmax log_softmax _softmax _log_softmax _safe_softmax cumsum index_select sum mean amax "
        "amin max min argmax argmin logsumexp var std norm linalg_vector_norm");
    // Beside those that torch tags as pointwise.
    add({split_pointwise},
        "_to_copy clone copy_ fill_ zero_ where masked_fill masked_fill_ square square_ gelu gelu_ "
        "silu silu_ relu relu_ relu6 relu6_ leaky_relu leaky_relu_ elu elu_ selu selu_ celu celu_ "
        "mish mish_ softplus hardtanh hardtanh_ hardswish hardswish_ hardsigmoid hardsigmoid_ "
        "log_sigmoid threshold threshold_");
    add({.decomposes = true},
        "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout einsum tensordot concat "
        "concatenate linalg_matmul multiply divide subtract _scaled_dot_product_attention_math "
        "_fused_sdp_choice");
    add({.reveals = true}, "detach resolve_conj resolve_neg");
    return table;
  }();
  const c10::OperatorName& name = op.operator_name();
  if (name.name == "aten::repeat_interleave")
    return {.decomposes = name.overload_name == "self_int"};
  if (const auto found = kTable->find(name.name); found != kTable->end()) return found->second;
  const bool pointwise = name.name.starts_with("aten::") && op.hasTag(at::Tag::pointwise) &&
                         !op.hasTag(at::Tag::nondeterministic_seeded);
  return {pointwise ? split_pointwise : nullptr};
}

bool only_makes_views(const c10::FunctionSchema& schema) {
  return gives_view(schema) && schema.name().starts_with("aten::");
}

/// Rules write to the first argument, or to none.
bool has_out_argument(const c10::FunctionSchema& schema) {
  return std::any_of(schema.arguments().begin(), schema.arguments().end(),
                     std::mem_fn(&c10::Argument::is_out));
}

/// What a call's arguments are to tensor parallelism.
struct SplitSurvey {
  bool activations = false;
  bool weights = false;
  bool head = false;
  /// A weight that is on other ranks of a pipeline, or the stand-in for a gradient.
  bool foreign = false;
  /// Of the first weight, split or not, of a model that has a team.
  std::shared_ptr<Team> team = nullptr;
  int parameter = -1;
  /// Of the first split weight or activation.
  std::shared_ptr<Team> splitter = nullptr;

  explicit SplitSurvey(Arguments arguments) {
    for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
      activations = activations || is_split(tensor);
      if (!splitter) splitter = team_of_facade(tensor);
      const std::optional<Tag> tag = find_tag(tensor);
      const std::shared_ptr<Binding> binding = tag ? tag->owner.lock() : nullptr;
      std::shared_ptr<Team> own = binding ? team_of(*binding) : nullptr;
      if (!tag || !own) return;
      const Split* split = own->split_of(tag->parameter);
      if (tag->gradient || (tag->hollow && split == nullptr)) {
        foreign = true;
        return;
      }
      weights = weights || tag->hollow;
      if (!splitter && tag->hollow) splitter = own;
      head = head || (tag->hollow && own->is_head(tag->parameter));
      if (team) return;
      team = std::move(own);
      parameter = tag->parameter;
    });
  }
};

void make_all_whole(Arguments values) {
  for_each_tensor(values, [](size_t, const at::Tensor& tensor) { make_whole(tensor); });
}

class TensorDiversion final : public Diversion {
 public:
  bool take(const OperatorCall& call) override {
    if (!Team::any()) return false;
    const SplitSurvey found(call.arguments());
    if (found.foreign) return false;
    if (found.team) found.team->in_step().before(call, found.parameter);
    if (!found.activations && !found.weights) {
      if (!within_a_rule) ReplicaCheck::note_kernel(call);
      return false;
    }

    const SplitTreatment treatment = treatment_of(call.op);
    const bool exposed = in_custom_function();
    if (exposed || treatment.reveals) make_all_whole(call.arguments());
    if (call.role == Role::kNoData || call.role == Role::kSeed || treatment.decomposes ||
        only_makes_views(call.op.schema()) || draws_on_a_cpu(call, treatment)) {
      return false;
    }
    if (treatment.rule != nullptr && !has_out_argument(call.op.schema())) {
      // The operators that a rule calls have inputs that differ by rank.
      const KnownInStep within_the_pass;
      if (follow_rule(call, found, treatment, exposed)) return true;
    }
    ReplicaCheck::note_kernel(call);
    make_all_whole(call.arguments());
    if (!found.weights) return false;
    run_with_whole_weights(call);
    return true;
  }

 private:
  static inline thread_local bool within_a_rule = false;

  /// False if the rule does not cover the call.
  static bool follow_rule(const OperatorCall& call, const SplitSurvey& found,
                          const SplitTreatment& treatment, bool exposed) {
    const auto leave = c10::make_scope_exit(
        [outer = std::exchange(within_a_rule, true)] { within_a_rule = outer; });
    // An edit of a weight keeps each rank's part of what that rank gave.
    const bool edits = !found.activations && call.op.schema().is_mutable();
    if (!edits) found.splitter->replicas().add_arguments(call);
    SplitCall split_call(call);
    if (!treatment.rule(split_call)) return false;
    const bool for_reading = is_for_reading(call, found, treatment);
    if (exposed || for_reading) make_all_whole(call.results());
    // An evaluation has no backward pass to end with the comparison.
    if (for_reading && found.head) found.splitter->replicas().compare();
    return true;
  }

  /// Attention with dropout is made of other operators there, which draw the whole mask.
  static bool draws_on_a_cpu(const OperatorCall& call, const SplitTreatment& treatment) {
    constexpr size_t kDropout = 4;
    return treatment.rule == split_attention && call.arguments()[kDropout].toDouble() > 0 &&
           call.arguments().front().toTensor().is_cpu();
  }

  /// Logits and copies of weights that have no gradient. The program may look at those on one rank
  /// alone, which is too late for a gather.
  static bool is_for_reading(const OperatorCall& call, const SplitSurvey& found,
                             const SplitTreatment& treatment) {
    if (treatment.rule == split_product) return found.head && !c10::GradMode::is_enabled();
    const c10::IValue& result = call.results().front();
    return !found.activations && result.isTensor() && !result.toTensor().requires_grad();
  }
};

}  // namespace

std::shared_ptr<void> run_tensor_parallel(const std::shared_ptr<Binding>& binding,
                                          const std::shared_ptr<Mesh>& mesh,
                                          const std::vector<Holding>& holdings, bool recomputing) {
  if (mesh->grid().tensor == 1) return nullptr;
  static auto* const kDiversion = new TensorDiversion();
  divert_all(*kDiversion);
  auto team = std::make_shared<Team>(mesh, holdings, recomputing);
  // The last split matrix is the model's head, if its results are split at all.
  for (int parameter = binding->weights().count() - 1; parameter >= 0; --parameter) {
    if (holdings[parameter].split.is_whole() || binding->weights().shown(parameter).dim() != 2) {
      continue;
    }
    team->mark_head(parameter);
    break;
  }
  auto parts = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (int parameter = 0; parameter < binding->weights().count(); ++parameter) {
    const NodePtr accumulator = try_get_grad_accumulator(binding->weights().shown(parameter));
    if (!accumulator) continue;
    parts->push_back(add_passing_hook(accumulator.get(), [team](const TensorList& gradients) {
      team->replicas().add_gradient(gradients[0]);
      return gradients;
    }));
  }
  parts->push_back(enrol(*binding, std::move(team)));
  return parts;
}

}  // namespace aliquot
