#include "plan/model_trace.h"

#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "activations/saved.h"
#include "context/parallel.h"
#include "graph/costs.h"
#include "graph/tracer.h"
#include "graph/undo.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "memory/meter.h"
#include "pipeline/executor.h"
#include "pipeline/program_call.h"
#include "plan/fake_tensors.h"
#include "plan/operator_costs.h"
#include "plan/saved_contents.h"
#include "precision/casts.h"

namespace aliquot {
namespace {

constexpr size_t kLeastSharedBytes = 64 * kKiB;

/// Also marks the terms of a tied parameter's gradient, which autograd adds up before it gives one.
void mark_gradient(ModelTrace& model, int value, int parameter) {
  const int maker = model.trace.values[value].maker;
  if (maker < model.forward_calls || std::exchange(model.gradient_of[value], parameter) >= 0)
    return;
  const Trace::Operator& traced = model.trace.operators[maker];
  if (traced.name != "aten::add" && traced.name != "aten::add_") return;
  for (const int term : traced.reads) mark_gradient(model, term, parameter);
}

/// The work of such a call is that of the operators which the wrapper calls on its parts.
bool has_frozen_wrapper(const Call& call) {
  bool found = false;
  for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
    found = found || (tensor.key_set().has(c10::DispatchKey::Python) && !tensor.requires_grad());
  });
  return found;
}

/// For ModelTrace::Call::needed_of_others. Backward needs as much again for the gradients.
int64_t bytes_needed_of_others(const Call& call, ConstArguments arguments) {
  const bool backward = call.name().ends_with("_backward");
  const auto tensor = [&](size_t i) { return arguments[i + (backward ? 1 : 0)].toTensor(); };
  int64_t bytes = 0;
  if (call.info.cost == CostRule::kConvolution) {
    const at::Tensor input = tensor(0);
    const int64_t dim = tiles::longest_dim(input.sizes(), tiles::dims_between(2, input.dim()));
    const auto setting = [&](size_t i) {
      const at::DimVector all = arguments[i + (backward ? 1 : 0)].toDimVector();
      return all[std::min<size_t>(dim - 2, all.size() - 1)];
    };
    const int64_t reach = (tensor(1).size(dim) - 1) * setting(5) + 1;
    const int64_t planes = std::max<int64_t>(reach - setting(3), 0);
    bytes = planes * static_cast<int64_t>(input.nbytes()) / std::max<int64_t>(input.size(dim), 1);
  } else if (call.info.cost == CostRule::kCpuFlashAttention) {
    bytes = static_cast<int64_t>(tensor(1).nbytes() + tensor(2).nbytes());
    // In a zigzag, a rank's queries see all of the others' first runs, and half of their second.
    if (/*is_causal*/ arguments[backward ? 7 : 4].toBool()) bytes = bytes * 3 / 4;
  }
  return backward ? 2 * bytes : bytes;
}

/// Traces the primitives of the example's forward and backward pass.
class ModelTracer final : public Layer {
 public:
  ModelTracer(ModelTrace& model, OperatorCosts& costs, bool accelerator)
      : Layer(Place::kActivations), model_(model), costs_(costs), accelerator_(accelerator) {}

  void trace() {
    const bool mixed =
        model_.blueprint.mixed || (model_.reference && model_.reference->blueprint.mixed);
    const PassScope with_casts(mixed ? std::make_shared<CastLayer>() : nullptr);
    const PassScope traced(*this);
    // In malloc's heap, the graph's nodes would keep freed tensors' memory from being used again.
    Meter own_pages(at::kCPU);
    own_pages.start();
    const auto at_end = c10::make_scope_exit([&] {
      own_pages.stop();
      Meter::release_cached_pages();
    });
    const at::Tensor loss = model_.built.spec.example();
    check_loss(loss);
    if (!loss.requires_grad()) {
      fail<OptionError>(
          "the example's loss has no gradient; do not detach it, and train some parameter");
    }
    tracer_.notice_frees();
    tracer_.finish();
    model_.forward_calls = static_cast<int>(model_.calls.size());
    origin_ = model_.forward_calls - 1;
    const auto hooks = take_gradients();
    torch::autograd::backward({loss}, {at::ones_like(loss)});
    tracer_.notice_frees();

    model_.gradient_of.resize(model_.trace.values.size(), -1);
    for (const auto& [value, parameter] : gradients_) mark_gradient(model_, value, parameter);
    for (const Trace::Value& value : model_.trace.values) {
      if (value.maker < 0 && value.freed == Trace::kNever) model_.lasting_bytes += value.bytes;
    }
  }

  void run(Call& call, const Next& next) override {
    if (accelerator_ && run_as_accelerator(call)) return;
    const bool splits =
        model_.forward_calls == 0 && call.info.splits_input != InputRule::kNone &&
        std::ranges::any_of(call.operands(),
                            [](const Operand& each) { return each.tag.has_value(); }) &&
        !split_of_input(call, 2).is_whole();
    const size_t first = model_.calls.size();
    call.is_primitive() && !has_frozen_wrapper(call) ? run_primitive(call, next) : next(call);
    for (size_t i = first; splits && i < model_.calls.size(); ++i)
      model_.calls[i].splits_input = true;
  }

  SavedHooks saved_tensor_hooks() override {
    return model_.forward_calls > 0 || model_.calls.empty()
               ? nullptr
               : std::make_unique<Hooks>(tracer_, saved_);
  }

 private:
  /// Drops a saved tensor unless it is small and real, so that it takes no memory and the trace
  /// shows when the program frees it.
  class Hooks final : public torch::autograd::SavedVariableHooks {
   public:
    Hooks(Tracer& tracer, SavedContents& saved) : tracer_(tracer), saved_(saved) {}

    void call_pack_hook(const at::Tensor& tensor) override {
      tensor_ = as_autograd_keeps(tensor);
      if (!is_activation(tensor)) return;
      const int value = tracer_.save(tensor_);
      // The results of a skipped call are fake however small they are.
      if (!is_large(tensor_) && !find_info<FakeInfo>(tensor_)) {
        // A few rows of a larger storage may be part of a whole data set.
        if (tensor_.nbytes() < std::max(kLeastSharedBytes, tensor_.storage().nbytes() / 2)) return;
        contents_ = saved_.share(tensor_.storage());
      }
      value_ = value;
      bytes_ = static_cast<int64_t>(tensor_.storage().nbytes());
      tensor_ = meta_like(tensor_);
    }

    at::Tensor call_unpack_hook() override {
      if (value_ < 0) return tensor_;
      const Unintercepted plain;
      const c10::Storage storage =
          contents_.defined() ? contents_.clone().storage() : fake_storage(bytes_);
      tracer_.alias(storage, value_);
      return on_storage(tensor_, storage);
    }

   private:
    Tracer& tracer_;
    SavedContents& saved_;
    at::Tensor tensor_;
    /// Undefined if it reads as zeros.
    at::Tensor contents_;
    int value_ = -1;
    int64_t bytes_ = 0;
  };

  /// Where a GPU's kernels keep less than a CPU's: attention that drops out, and dropout's mask.
  static bool run_as_accelerator(Call& call) {
    const std::string& name = call.name();
    const Arguments arguments = call.rewrite();
    if (name == "aten::scaled_dot_product_attention") arguments[4] = 0.0;
    if (name != "aten::dropout" || !arguments[2].toBool() || arguments[1].toDouble() == 0)
      return false;
    const at::Tensor& input = arguments[0].toTensor();
    call.finish({std::get<0>(at::native_dropout(input, arguments[1].toDouble(), true))});
    return true;
  }

  /// Notes which dimension of a weight `call` sums over, if it is a matmul or an embedding.
  void note_summed_dim(ModelTrace::Call& own, const Call& call, const Operand& weight) const {
    const at::Tensor& whole = model_.blueprint.table.tensors[weight.tag->parameter];
    if (whole.dim() != 2 || weight.tensor.dim() < 2) return;
    const size_t left = call.info.cost == CostRule::kAddMatmul ? 1 : 0;
    const bool matmul = call.info.sharding == ShardingRule::kMatmul && weight.position >= left;
    if (!matmul && call.info.sharding != ShardingRule::kEmbedding) return;
    const int64_t summed = !matmul ? 0 : (weight.position == left ? -1 : -2);
    own.summed_parameter = weight.tag->parameter;
    own.summed_dim = weight.tensor.stride(summed) == whole.stride(0) ? 0 : 1;
  }

  /// The forward call that the next call is, or is the backward of.
  int next_origin() {
    if (model_.forward_calls == 0) return static_cast<int>(model_.calls.size());
    const auto node = torch::autograd::get_current_node();
    const std::optional<int> maker = node ? tracer_.maker_of(node->sequence_nr()) : std::nullopt;
    if (maker && *maker < model_.forward_calls) origin_ = *maker;
    return origin_;
  }

  /// Names the layer of a forward call that uses those parameters, of the model and the reference.
  void name_layer(const Call& call, const std::vector<int>& own, const std::vector<int>& theirs) {
    const auto named = [&](const Blueprint& blueprint, int parameter) {
      return layer_named(blueprint.table.names[parameter],
                         call.name().starts_with("aten::embedding"));
    };
    std::string layer = model_.layers.empty() ? "" : model_.layers.back();
    if (!own.empty()) layer = named(model_.blueprint, own.front());
    if (!theirs.empty())
      layer = "the reference's " + named(model_.reference.value().blueprint, theirs.front());
    model_.layers.push_back(std::move(layer));
  }

  void run_primitive(Call& call, const Next& next) {
    const HiddenFrom inside(place());
    const Operands operands(call);
    bool plain = operands.tensors.size() == call.operands().size();
    ModelTrace::Call& own = model_.calls.emplace_back(ModelTrace::Call{next_origin()});
    std::vector<int> parameters;
    std::vector<int> of_reference;
    for (const Operand& operand : operands.tensors) {
      // A weight with an owner is of a prepared model that the planned one calls.
      if (!operand.tag || !operand.tag->owner.expired()) continue;
      if (const int beyond = operand.tag->parameter - model_.blueprint.table.size(); beyond >= 0) {
        of_reference.push_back(beyond);
        continue;
      }
      parameters.push_back(operand.tag->parameter);
      note_summed_dim(own, call, operand);
    }
    if (model_.forward_calls == 0) name_layer(call, parameters, of_reference);
    if (!of_reference.empty()) model_.reference.value().uses.push_back(std::move(of_reference));
    torch::jit::Stack arguments(call.arguments().begin(), call.arguments().end());
    Trace::Operator& traced = tracer_.record(call, operands, std::move(parameters), [&] {
      undo_.before(call, operands);
      next(call);
      undo_.after(call, operands);
    });

    for_each_tensor(call.results(),
                    [&](size_t, const at::Tensor& result) { plain = plain && is_plain(result); });
    if (!plain) return;
    const Unintercepted unseen;
    if (call.info.reads_data() || call.info.tiling != TilingRule::kNone)
      own.tiling = call.info.tiling;
    own.flops = work_of(call, arguments).flops;
    own.needed_of_others = bytes_needed_of_others(call, arguments);
    own.operand_bytes = bytes_in(arguments) + bytes_in(call.results());
    std::tie(traced.seconds, own.scratch_bytes) = costs_.of(call, arguments);
  }

  /// Takes each gradient as it is made, as the engine does, for as long as the results last.
  std::vector<std::shared_ptr<void>> take_gradients() {
    std::vector<std::shared_ptr<void>> hooks;
    for (int parameter = 0; parameter < model_.blueprint.table.size(); ++parameter) {
      const at::Tensor& tensor = model_.blueprint.table.tensors[parameter];
      if (!tensor.requires_grad()) continue;
      const auto take = [this, parameter](const TensorList& gradients) {
        if (const auto value = tracer_.find(gradients[0]))
          gradients_.emplace_back(*value, parameter);
        return TensorList(1);
      };
      hooks.push_back(add_passing_hook(grad_accumulator(tensor).get(), take));
    }
    return hooks;
  }

  ModelTrace& model_;
  OperatorCosts& costs_;
  const bool accelerator_;
  Tracer tracer_{model_.trace};
  Undo undo_{is_large};
  SavedContents saved_;
  /// Each value that a parameter was given as its gradient, and that parameter.
  std::vector<std::pair<int, int>> gradients_;
  int origin_ = 0;
};

/// Gives the weights fake data as `prepare` would leave them: of the compute dtype, and tagged,
/// though with no owner, and numbered from `first`. Dropping the result gives a model that was
/// built earlier its own again.
std::shared_ptr<void> fake_weights(const Blueprint& blueprint, int first) {
  const Unintercepted plain;
  const std::vector<at::Tensor>& tensors = blueprint.table.tensors;
  const auto own = c10::fmap(tensors, [](const at::Tensor& each) { return each.variable_data(); });
  std::shared_ptr<void> put_back(nullptr, [tensors, own](void*) {
    const Unintercepted unseen;
    for (size_t i = 0; i < own.size(); ++i) tensors[i].set_data(own[i]);
  });
  const at::NoGradGuard no_grad;
  for (int parameter = 0; parameter < std::ssize(tensors); ++parameter) {
    const at::Tensor& tensor = tensors[parameter];
    const auto type = static_cast<at::ScalarType>(blueprint.specs[parameter].type);
    const at::Tensor user = fake_like(tensor, type);
    describe_storage(user.storage(), Tag{.owner = {}, .parameter = first + parameter});
    point_storage(user.storage(), fake_like(tensor, type));
    tensor.set_data(user);
  }
  return put_back;
}

void trace_for_cuts(ModelTrace& model, const ModelSource& source) {
  const Blueprint& blueprint = model.blueprint;
  const ModelSpec& spec = model.built.spec;
  const std::vector<Split> whole(blueprint.specs.size());
  try {
    model.graph = trace_operator_graph({spec.example, blueprint.table.tensors, whole, spec.buffers,
                                        blueprint.mixed, blueprint.device, is_large});
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    const size_t begin = text.find(kCannotSplit);
    if (begin == std::string_view::npos) throw;
    if (source.forget_error) source.forget_error();
    model.why_whole = text.substr(begin, text.find('\n', begin) - begin);
  }
}

}  // namespace

ModelTrace trace_model(const ModelSource& source, const Hardware& hardware,
                       const PlanOptions& options) {
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode with_gradients(true);
  FakeTensorLayer fake_layer(source.forget_error);
  const Intercepted users_code;
  const Options precision{.precision = precision_name(hardware.precision)};
  ModelTrace model{source.build(precision.precision), {}};
  PlannedModel& built = model.built;
  built.spec.optimizers = {{"AdamW", {}}};
  model.blueprint = make_blueprint(built.spec, precision);
  if (built.reference) model.reference = {make_blueprint(*built.reference, precision)};
  model.parameter_count = built.quantised_weights - built.quantised_elements;
  for (const ParameterSpec& spec : model.blueprint.specs) {
    model.parameter_count += spec.numel();
    model.trained_count += spec.trainable ? spec.numel() : 0;
  }
  if (model.parameter_count == 0) fail<OptionError>("the model has no parameters");
  model.blueprint.moments = options.optimizer_floats;
  model.blueprint.device = hardware.device;
  if (!built.runs_reference &&
      options.pipeline.value_or(options.fewest ? 2 : hardware.cluster.ranks) > 1)
    trace_for_cuts(model, source);

  const auto fakes = fake_weights(model.blueprint, 0);
  const auto references_fakes =
      model.reference ? fake_weights(model.reference->blueprint, model.blueprint.table.size())
                      : nullptr;
  intercept_saved_tensors();
  OperatorCosts costs(hardware, source.forget_error);
  ModelTracer(model, costs, !hardware.device.is_cpu()).trace();
  built.spec.example = nullptr;
  return model;
}

}  // namespace aliquot
