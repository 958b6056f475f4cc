// include/aliquot/aliquot.h: describes torch::nn modules and torch::optim optimizers to a Runtime.
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include <cstdlib>

#include "aliquot/aliquot.h"
#include "engine/train_step.h"

namespace aliquot {
namespace {

namespace optim = torch::optim;

NamedTensors listed(const torch::OrderedDict<std::string, torch::Tensor>& dictionary) {
  NamedTensors tensors;
  for (const auto& item : dictionary) {
    if (item.value().defined()) tensors.push_back({item.key(), item.value()});
  }
  return tensors;
}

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
std::optional<ParameterGroup> native_settings(const optim::Optimizer& optimizer,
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

bool can_be_native(const optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!native_settings(optimizer, group.options())) return false;
    for (const at::Tensor& tensor : group.params()) {
      const bool other =
          tensor.requires_grad() && format_of(tensor.scalar_type()) == Format::kOther;
      if (other && typeid(optimizer) != typeid(Lamb)) return false;
    }
  }
  // State from earlier steps lives in the optimizer, so it goes on stepping itself.
  return optimizer.state().empty();
}

OptimizerSpec describe(optim::Optimizer& optimizer, bool native) {
  OptimizerSpec spec{c10::demangle(typeid(optimizer).name()), {}};
  for (const auto& group : optimizer.param_groups()) {
    const auto settings = native ? native_settings(optimizer, group.options()) : std::nullopt;
    spec.groups.push_back({settings.value_or(ParameterGroup()), group.params()});
  }
  if (!native) spec.foreign_step = [&optimizer] { optimizer.step(); };
  return spec;
}

const Job& join_job(const Options& options) {
  static const Job* const kJob = [&] {
    const Launch launch = read_launch();
    const Seconds timeout(options.timeout);
    auto* job =
        new Job{nullptr, open_store(launch, timeout), []() -> BackendPtr {
                  fail<OptionError>("from C++, several ranks can train only a model on the CPU");
                }};
    job->group =
        &Group::connect(job->store, launch.rank, launch.size, options.transport == "auto", timeout);
    std::atexit([] { Group::leave_all(std::nullopt); });
    return job;
  }();
  return *kJob;
}

}  // namespace

torch::Tensor Lamb::step(LossClosure /*closure*/) {
  fail("aliquot::Lamb steps through the Engine that aliquot::prepare returns");
}

struct Engine::State {
  torch::nn::Module& model;
  optim::Optimizer* optimizer;
  bool native;
  Runtime runtime;

  optim::Optimizer& trained_by() const {
    if (optimizer == nullptr) fail("this model was prepared with no optimizer, so it cannot step");
    return *optimizer;
  }
};

Engine::Engine(torch::nn::Module& model, optim::Optimizer* optimizer, const Options& options) {
  check_options(options);
  if (dynamic_cast<optim::LBFGS*>(optimizer) != nullptr) {
    fail<OptionError>("LBFGS needs a closure and all parameters at once, so it cannot be sharded");
  }
  const bool native = optimizer != nullptr && can_be_native(*optimizer);
  ModelSpec spec{listed(model.named_parameters()), listed(model.named_buffers()), {}};
  if (optimizer != nullptr) spec.optimizers.push_back(describe(*optimizer, native));
  state_.reset(new State{model, optimizer, native, Runtime(join_job(options), spec, options)});
  for (const auto& [name, tensor] : spec.parameters) {
    if (optimizer != nullptr && !state_->runtime.owns(tensor)) {
      optimizer->state().erase(tensor.unsafeGetTensorImpl());
    }
  }
}

Engine prepare(torch::nn::Module& model, optim::Optimizer& optimizer, const Options& options) {
  return {model, &optimizer, options};
}

Engine prepare(torch::nn::Module& model, const Options& options) {
  return {model, nullptr, options};
}

void Engine::step() {
  state_->runtime.step(describe(state_->trained_by(), state_->native),
                       listed(state_->model.named_buffers()));
}

void Engine::zero_grad() {
  state_->trained_by().zero_grad();
  state_->runtime.gradients_cleared();
}

double Engine::train_on(size_t count, const std::function<Loss(size_t)>& loss_of) {
  state_->trained_by();
  return aliquot::train_step(state_->runtime, count, loss_of, [this] { step(); });
}

torch::OrderedDict<std::string, torch::Tensor> Engine::full_state_dict() {
  NamedTensors entries = listed(state_->model.named_parameters());
  for (NamedTensor& buffer : listed(state_->model.named_buffers()))
    entries.push_back(std::move(buffer));
  const std::vector<at::Tensor> copies = state_->runtime.full_state_dict(entries);
  torch::OrderedDict<std::string, torch::Tensor> dictionary;
  for (size_t i = 0; i < entries.size(); ++i) dictionary.insert(entries[i].name, copies[i]);
  return dictionary;
}

double Engine::grad_norm() {
  return state_->runtime.grad_norm();
}

torch::Tensor Engine::full_grad(const std::string& name) {
  return state_->runtime.full_grad(name);
}

void Engine::gathered(const std::function<void()>& body) {
  state_->runtime.open();
  try {
    body();
  } catch (...) {
    state_->runtime.close(false);
    throw;
  }
  state_->runtime.close(true);
}

RankLayout Engine::layout() const {
  return state_->runtime.layout();
}

Stats Engine::stats() const {
  return state_->runtime.stats();
}

}  // namespace aliquot
