#include "api/cpp_optimizer.h"

#include <torch/optim.h>

#include "aliquot/aliquot.h"
#include "api/cpp_document.h"
#include "base/error.h"
#include "internals/arguments.h"
#include "internals/tensors.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

namespace optim = torch::optim;

template <class AdamOptions>
ParameterGroup adam_settings(const optim::OptimizerOptions& options, Algorithm algorithm,
                             bool decoupled) {
  const auto& adam = dynamic_cast<const AdamOptions&>(options);
  return {.algorithm = algorithm,
          .lr = adam.lr(),
          .weight_decay = adam.weight_decay(),
          .decoupled_weight_decay = decoupled,
          .beta1 = std::get<0>(adam.betas()),
          .beta2 = std::get<1>(adam.betas()),
          .eps = adam.eps(),
          .amsgrad = adam.amsgrad()};
}

/// Only for these very classes: a subclass may step in its own way.
std::optional<ParameterGroup> fused_settings(const optim::Optimizer& optimizer,
                                             const optim::OptimizerOptions& options) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam))
    return adam_settings<optim::AdamOptions>(options, Algorithm::kAdam, false);
  if (type == typeid(optim::AdamW))
    return adam_settings<optim::AdamWOptions>(options, Algorithm::kAdam, true);
  if (type == typeid(Lamb))
    return adam_settings<optim::AdamWOptions>(options, Algorithm::kLamb, false);
  if (type != typeid(optim::SGD)) return std::nullopt;
  const auto& sgd = dynamic_cast<const optim::SGDOptions&>(options);
  return ParameterGroup{.lr = sgd.lr(),
                        .weight_decay = sgd.weight_decay(),
                        .momentum = sgd.momentum(),
                        .dampening = sgd.dampening(),
                        .nesterov = sgd.nesterov()};
}

bool can_be_fused(const optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!fused_settings(optimizer, group.options())) return false;
    for (const at::Tensor& tensor : group.params()) {
      const bool other =
          tensor.requires_grad() && format_of(tensor.scalar_type()) == Format::kOther;
      if (other && typeid(optimizer) != typeid(Lamb)) return false;
    }
  }
  // State from earlier steps lives in the optimizer, so it goes on stepping itself.
  return optimizer.state().empty();
}

/// Calls `visit(name, member)` for each member of an optimizer's options or state, by the names
/// that Python's optimizers use. libtorch's own serialisation is a pickle.
template <class T, class Visit>
void for_each_member(T& object, const Visit& visit) {
#define ALIQUOT_MEMBER(name) \
  if constexpr (requires { object.name(); }) visit(#name, object.name())
  ALIQUOT_MEMBER(lr);
  ALIQUOT_MEMBER(betas);
  ALIQUOT_MEMBER(eps);
  ALIQUOT_MEMBER(weight_decay);
  ALIQUOT_MEMBER(amsgrad);
  ALIQUOT_MEMBER(momentum);
  ALIQUOT_MEMBER(dampening);
  ALIQUOT_MEMBER(nesterov);
  ALIQUOT_MEMBER(alpha);
  ALIQUOT_MEMBER(centered);
  ALIQUOT_MEMBER(lr_decay);
  ALIQUOT_MEMBER(initial_accumulator_value);
  ALIQUOT_MEMBER(step);
  ALIQUOT_MEMBER(exp_avg);
  ALIQUOT_MEMBER(exp_avg_sq);
  ALIQUOT_MEMBER(max_exp_avg_sq);
  ALIQUOT_MEMBER(momentum_buffer);
  ALIQUOT_MEMBER(square_avg);
  ALIQUOT_MEMBER(grad_avg);
  ALIQUOT_MEMBER(sum);
#undef ALIQUOT_MEMBER
}

/// Calls `body` with `options` as their own type, and with a new state of the matching type.
template <class Body>
void with_types(optim::OptimizerOptions& options, const Body& body) {
  const auto attempt = [&]<class Options, class State>(Options*, State state) {
    if (typeid(options) == typeid(Options)) body(static_cast<Options&>(options), std::move(state));
    return typeid(options) == typeid(Options);
  };
  if (attempt(static_cast<optim::SGDOptions*>(nullptr), optim::SGDParamState()) ||
      attempt(static_cast<optim::AdamOptions*>(nullptr), optim::AdamParamState()) ||
      attempt(static_cast<optim::AdamWOptions*>(nullptr), optim::AdamWParamState()) ||
      attempt(static_cast<optim::RMSpropOptions*>(nullptr), optim::RMSpropParamState()) ||
      attempt(static_cast<optim::AdagradOptions*>(nullptr), optim::AdagradParamState())) {
    return;
  }
  fail("an optimizer with ", c10::demangle(typeid(options).name()),
       " cannot be saved or loaded; only libtorch's own options and states can");
}

template <class T>
Fields members_of(T& object) {
  Fields fields;
  for_each_member(object, [&](const char* name, const auto& member) { fields[name] = member; });
  return fields;
}

template <class T>
void set_member(T& member, const c10::IValue& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    member = (value.isTensor() ? value.toTensor().item() : value.toScalar()).to<T>();
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    member = value.toTensor();
  } else {
    const auto pair =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    set_member(std::get<0>(member), pair.at(0));
    set_member(std::get<1>(member), pair.at(1));
  }
}

template <class T>
void set_members(T& object, const Fields& fields) {
  for_each_member(object, [&](const char* name, auto& member) {
    if (fields.contains(name) && !fields.at(name).isNone()) set_member(member, fields.at(name));
  });
}

}  // namespace

CppOptimizer::CppOptimizer(optim::Optimizer& optimizer)
    : optimizer_(optimizer), fused_(can_be_fused(optimizer)) {
  if (dynamic_cast<optim::LBFGS*>(&optimizer) != nullptr) {
    fail<OptionError>("LBFGS needs a closure and all parameters at once, so it cannot be sharded");
  }
}

bool CppOptimizer::runs_whole() const {
  const std::type_info& type = typeid(optimizer_);
  return type != typeid(optim::SGD) && type != typeid(optim::Adam) &&
         type != typeid(optim::AdamW) && type != typeid(optim::RMSprop) &&
         type != typeid(optim::Adagrad) && type != typeid(Lamb);
}

OptimizerSpec CppOptimizer::describe() const {
  OptimizerSpec spec{c10::demangle(typeid(optimizer_).name()), {}};
  for (const auto& group : optimizer_.param_groups()) {
    const auto settings = fused_ ? fused_settings(optimizer_, group.options()) : std::nullopt;
    spec.groups.push_back({settings.value_or(ParameterGroup()), group.params()});
  }
  if (!fused_) spec.unfused_step = [&optimizer = optimizer_] { optimizer.step(); };
  if (runs_whole()) {
    spec.materialization = Materialization::kWhole;
    spec.why_whole = "it is not one of libtorch's own classes";
  }
  return spec;
}

OptimizerState CppOptimizer::state() const {
  OptimizerState result{describe()};
  BoxedList groups(c10::AnyType::get());
  for (auto& group : optimizer_.param_groups()) {
    with_types(group.options(), [&]<class State>(auto& options, const State&) {
      BoxedDict settings(c10::StringType::get(), c10::AnyType::get());
      for (const auto& [name, value] : members_of(options)) settings.insert(name, value);
      groups.push_back(settings);
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer_.state().find(tensor_id(parameter));
        Document& document = result.states.emplace_back();
        if (found == optimizer_.state().end()) continue;
        optim::OptimizerParamState& state = *found->second;
        if (typeid(state) != typeid(State)) {
          fail("an optimizer with ", c10::demangle(typeid(state).name()),
               " cannot be saved; only libtorch's own options and states can");
        }
        document = to_document(members_of(static_cast<State&>(state)), "the optimizer's state");
      }
    });
  }
  result.settings = to_document({{"param_groups", groups}}, "the optimizer's options");
  return result;
}

void CppOptimizer::restore(const OptimizerState& state,
                           const std::function<bool(const at::Tensor&)>& owns) const {
  const BoxedList groups = from_document(state.settings).at("param_groups").toList();
  auto document = state.states.begin();
  optimizer_.state().clear();
  for (size_t number = 0; number < groups.size(); ++number) {
    auto& group = optimizer_.param_groups().at(number);
    with_types(group.options(), [&]<class State>(auto& options, const State& fresh) {
      Fields settings;
      for (const auto& entry : groups.get(number).toGenericDict()) {
        settings[entry.key().toStringRef()] = entry.value();
      }
      set_members(options, settings);
      if (fused_) return;
      for (const at::Tensor& parameter : group.params()) {
        Fields fields = from_document(*document++);
        if (fields.empty() || !(runs_whole() || owns(parameter))) continue;
        for (auto& [name, value] : fields) {
          if (value.isTensor()) value = value.toTensor().to(parameter.device());
        }
        auto restored = std::make_unique<State>(fresh);
        set_members(*restored, fields);
        optimizer_.state()[tensor_id(parameter)] = std::move(restored);
      }
    });
  }
}

}  // namespace aliquot
