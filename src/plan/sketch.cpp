#include "plan/sketch.h"

#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "activations/saved.h"
#include "activations/tracer.h"
#include "activations/undo.h"
#include "dispatch/effects.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "pipeline/executor.h"
#include "pipeline/program_call.h"
#include "plan/blanks.h"
#include "plan/operator_costs.h"
#include "precision/casts.h"

namespace aliquot {
namespace {

class Sketcher final : public Layer {
 public:
  Sketcher(Sketch& sketch, OperatorCosts& costs, bool accelerator)
      : Layer(Place::kActivations), sketch_(sketch), costs_(costs), accelerator_(accelerator) {}

  void trace() {
    const PassScope with_casts(sketch_.blueprint.mixed ? &process_layer<CastLayer>() : nullptr);
    const PassScope traced(this);
    const at::Tensor loss = sketch_.model.example();
    check_loss(loss);
    if (!loss.requires_grad()) {
      fail<OptionError>(
          "the example's loss has no gradient; do not detach it, and train some parameter");
    }
    tracer_.notice_frees();
    tracer_.finish();
    sketch_.forward_calls = static_cast<int>(sketch_.calls.size());
    origin_ = sketch_.forward_calls - 1;
    const auto hooks = take_gradients();
    torch::autograd::backward({loss}, {at::ones_like(loss)});
    tracer_.notice_frees();
    sketch_.values.resize(sketch_.trace.values.size());
    for (size_t value = 0; value < sketch_.values.size(); ++value) {
      const Trace::Value& traced = sketch_.trace.values[value];
      if (sketch_.values[value].maker < 0 && traced.freed == Trace::kNever)
        sketch_.lasting_bytes += traced.bytes;
    }
  }

  void run(Call& call, const Next& next) override {
    if (accelerator_ && run_as_accelerator(call)) return;
    call.is_primitive() ? run_primitive(call, next) : next(call);
  }

  SavedHooks saved_tensor_hooks() override {
    return sketch_.forward_calls > 0 || sketch_.calls.empty() ? nullptr
                                                              : std::make_unique<Hooks>(*this);
  }

 private:
  /// Lets go of a large or blank tensor, so that the trace shows when the program does.
  class Hooks final : public torch::autograd::SavedVariableHooks {
   public:
    explicit Hooks(Sketcher& sketcher) : sketcher_(sketcher) {}

    void call_pack_hook(const at::Tensor& tensor) override {
      tensor_ = as_autograd_keeps(tensor);
      if (!is_activation(tensor)) return;
      sketcher_.running_ ? sketcher_.waiting_.push_back(this) : file();
    }

    void file() {
      sketcher_.tracer_.save(tensor_);
      if (!is_large(tensor_) && !is_blank(tensor_)) return;
      value_ = sketcher_.tracer_.number_of(tensor_);
      bytes_ = static_cast<int64_t>(tensor_.storage().nbytes());
      tensor_ = outline_of(tensor_);
    }

    at::Tensor call_unpack_hook() override {
      if (value_ < 0) return tensor_;
      const c10::Storage storage = blank_storage(bytes_);
      sketcher_.tracer_.stand_in(storage, value_);
      return on_storage(tensor_, storage);
    }

   private:
    Sketcher& sketcher_;
    at::Tensor tensor_;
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
    at::Tensor result =
        std::get<0>(at::native_dropout(arguments[0].toTensor(), arguments[1].toDouble(), true));
    call.finish({std::move(result)});
    return true;
  }

  void note_weight(Sketch::Call& own, const std::string& name, size_t position,
                   const at::Tensor& tensor) {
    const std::optional<Tag> tag = find_tag(tensor);
    if (!tag || !tag->owner.expired()) return;
    own.parameters.push_back(tag->parameter);
    const at::Tensor& whole = sketch_.blueprint.tensors[tag->parameter];
    if (whole.dim() != 2 || tensor.dim() < 2) return;
    const size_t left = name == "aten::addmm" || name == "aten::baddbmm" ? 1 : 0;
    const bool product = left > 0 || name == "aten::mm" || name == "aten::bmm";
    if (name != "aten::embedding" && !(product && position >= left)) return;
    const int64_t summed = !product ? 0 : (position == left ? -1 : -2);
    own.summed_parameter = tag->parameter;
    own.summed_dim = tensor.stride(summed) == whole.stride(0) ? 0 : 1;
  }

  void place(Sketch::Call& own, const std::string& name) {
    if (sketch_.forward_calls > 0) {
      const auto node = torch::autograd::get_current_node();
      const std::optional<int> maker = node ? tracer_.maker_of(node->sequence_nr()) : std::nullopt;
      if (maker && *maker < sketch_.forward_calls) origin_ = *maker;
      own.origin = origin_;
      own.layer = sketch_.calls[origin_].layer;
      return;
    }
    if (!own.parameters.empty()) {
      std::string layer = layer_named(sketch_.blueprint.names[own.parameters.front()],
                                      name.starts_with("aten::embedding"));
      if (layer != sketch_.layers.back()) sketch_.layers.push_back(std::move(layer));
    }
    own.origin = static_cast<int>(sketch_.calls.size());
    own.layer = static_cast<int>(sketch_.layers.size()) - 1;
  }

  void run_primitive(Call& call, const Next& next) {
    const std::string& name = call.name();
    const HiddenFrom inside(Layer::place());
    running_ = true;
    const auto done = c10::make_scope_exit([&] {
      running_ = false;
      waiting_.clear();
    });
    const Operands operands(call);
    Sketch::Call own{.random = call.generator().has_value()};
    bool plain = true;
    for_each_tensor(call.arguments(), [&](size_t position, const at::Tensor& tensor) {
      plain = plain && is_plain(tensor);
      if (is_plain(tensor)) note_weight(own, name, position, tensor);
    });
    place(own, name);
    tracer_.begin(call, operands, own.parameters.empty() ? -1 : own.parameters.front());
    sketch_.calls.push_back(std::move(own));
    torch::jit::Stack arguments(call.arguments().begin(), call.arguments().end());
    undo_.before(call, operands);
    next(call);
    undo_.after(call, operands);
    tracer_.end(call, operands);
    for (Hooks* hooks : waiting_) hooks->file();

    Trace::Operator& traced = sketch_.trace.operators.back();
    sketch_.values.resize(sketch_.trace.values.size());
    for (const int value : traced.makes)
      sketch_.values[value].maker = static_cast<int>(sketch_.calls.size()) - 1;
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      plain = plain && is_plain(result);
      if (is_plain(result) && result.requires_grad() && tracer_.knows(result))
        sketch_.values[tracer_.number_of(result)].differentiable = true;
    });
    if (!plain) return;
    const Unintercepted unseen;
    const auto [seconds, scratch] = costs_.of(call.op, arguments, call.results());
    traced.seconds = seconds;
    sketch_.calls.back().scratch_bytes = scratch;
  }

  /// The terms of a tied parameter's gradient are added up before it is given one.
  void mark_gradient(int value, int parameter) {
    Sketch::Value& own = sketch_.values[value];
    if (own.maker < sketch_.forward_calls || std::exchange(own.gradient_of, parameter) >= 0) return;
    const Trace::Operator& maker = sketch_.trace.operators[own.maker];
    if (maker.name != "aten::add" && maker.name != "aten::add_") return;
    for (const int term : maker.reads) mark_gradient(term, parameter);
  }

  /// The engine takes each gradient as it is made, for as long as the results last.
  std::vector<std::shared_ptr<void>> take_gradients() {
    std::vector<std::shared_ptr<void>> hooks;
    for (int parameter = 0; parameter < std::ssize(sketch_.blueprint.tensors); ++parameter) {
      const at::Tensor& tensor = sketch_.blueprint.tensors[parameter];
      if (!tensor.requires_grad()) continue;
      const auto take = [this, parameter](const TensorList& gradients) {
        if (const at::Tensor& gradient = gradients[0];
            gradient.defined() && is_plain(gradient) && tracer_.knows(gradient)) {
          mark_gradient(tracer_.number_of(gradient), parameter);
        }
        return TensorList(1);
      };
      hooks.push_back(add_passing_hook(grad_accumulator(tensor).get(), take));
    }
    return hooks;
  }

  Sketch& sketch_;
  OperatorCosts& costs_;
  const bool accelerator_;
  Tracer tracer_{sketch_.trace, [](const at::Tensor& tensor) {
                   return static_cast<int64_t>(tensor.storage().nbytes());
                 }};
  Undo undo_{is_large};
  bool running_ = false;
  /// What the running primitive has saved.
  std::vector<Hooks*> waiting_;
  int origin_ = 0;
};

/// Makes them as `prepare` does, for as long as the result lasts: of the compute type, and tagged,
/// though with no owner. A model that was built earlier then has its own again.
std::shared_ptr<void> stand_in_for_weights(const Blueprint& blueprint) {
  const Unintercepted plain;
  std::vector<at::Tensor> own;
  own.reserve(blueprint.tensors.size());
  for (const at::Tensor& tensor : blueprint.tensors) own.push_back(tensor.variable_data());
  std::shared_ptr<void> put_back(nullptr, [tensors = blueprint.tensors, own](void*) {
    const Unintercepted unseen;
    for (size_t i = 0; i < own.size(); ++i) tensors[i].set_data(own[i]);
  });
  const at::NoGradGuard no_grad;
  for (int parameter = 0; parameter < std::ssize(blueprint.tensors); ++parameter) {
    const at::Tensor& tensor = blueprint.tensors[parameter];
    const auto type = static_cast<at::ScalarType>(blueprint.specs[parameter].type);
    const at::Tensor shown = blank_like(tensor, type);
    tag_storage(shown.storage(), {.owner = {}, .parameter = parameter});
    point_storage(shown.storage(), blank_like(tensor, type));
    tensor.set_data(shown);
  }
  return put_back;
}

void outline(Sketch& sketch, const ModelSource& source) {
  const Blueprint& blueprint = sketch.blueprint;
  const std::vector<Split> whole(blueprint.specs.size());
  try {
    sketch.outline =
        outline_program({sketch.model.example, blueprint.tensors, whole, sketch.model.buffers,
                         blueprint.mixed, blueprint.device, is_large});
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    const size_t begin = text.find(kCannotSplit);
    if (begin == std::string_view::npos) throw;
    if (source.forget_error) source.forget_error();
    sketch.why_whole = text.substr(begin, text.find('\n', begin) - begin);
  }
}

}  // namespace

int64_t Sketch::count_parameters() const {
  int64_t count = 0;
  for (const ParameterSpec& spec : blueprint.specs) count += spec.numel();
  return count;
}

Sketch sketch_model(const ModelSource& source, const Hardware& hardware, int moments,
                    bool cutting) {
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode with_gradients(true);
  Blanks blanks(source.forget_error);
  const Intercepted users_code;
  Sketch sketch{source.build(), {}};
  sketch.model.optimizers = {{"AdamW", {}}};
  sketch.blueprint = make_blueprint(sketch.model, {.precision = hardware.precision});
  if (sketch.count_parameters() == 0) fail<OptionError>("the model has no parameters");
  sketch.blueprint.moments = moments;
  sketch.blueprint.device = hardware.device;
  if (cutting) outline(sketch, source);

  const auto stand_ins = stand_in_for_weights(sketch.blueprint);
  intercept_saved_tensors();
  OperatorCosts costs(hardware, source.forget_error);
  Sketcher(sketch, costs, !hardware.device.is_cpu()).trace();
  sketch.model.example = nullptr;
  return sketch;
}

}  // namespace aliquot
