// include/aliquot/aliquot.h and plan.h: describes torch::nn modules to a Runtime or the planner.
#include <cstdlib>

#include "aliquot/aliquot.h"
#include "api/cpp_document.h"
#include "api/cpp_optimizer.h"
#include "checkpoint/preemption.h"
#include "engine/device.h"
#include "engine/recording.h"
#include "init/deferred.h"
#include "internals/tensors.h"
#include "plan/questions.h"

namespace aliquot {
namespace {

NamedTensors listed(const torch::OrderedDict<std::string, torch::Tensor>& dictionary) {
  NamedTensors tensors;
  for (const auto& item : dictionary) {
    if (item.value().defined()) tensors.push_back({item.key(), item.value()});
  }
  return tensors;
}

NamedTensors entries_of(const torch::nn::Module& model) {
  NamedTensors entries = listed(model.named_parameters());
  for (NamedTensor& buffer : listed(model.named_buffers())) entries.push_back(std::move(buffer));
  return entries;
}

/// Not a std::exception, so that the handlers in the user's loss function let it by.
[[noreturn]] void leave_stage() {
  struct StageEnd {};
  throw StageEnd();  // NOLINT(hicpp-exception-baseclass)
}

Job join_job(const Config& config, at::Device device) {
  static const Job* const kJob = [&] {
    const Launch launch = read_launch();
    const Seconds timeout(config.timeout);
    auto* job = new Job{nullptr, open_store(launch, timeout), nullptr};
    job->group =
        &Group::connect(job->store, launch.rank, launch.size, config.shared_memory, timeout);
    std::atexit([] {
      Group::leave_all(std::nullopt);
      Saving::wait_for_all();
    });
    return job;
  }();
  if (device.is_cpu() || kJob->group->size() == 1) return *kJob;
  return {kJob->group, kJob->store, registered_backend(kJob->store, kJob->group->rank(), device)};
}

/// A libtorch optimizer's own step has no hook, and knows nothing of master weights or clipping.
void refuse_plain_step() {
  if (at::GradMode::is_enabled()) return;
  fail(
      "a whole gradient was read under NoGradGuard, as optimizer.step() does; step with "
      "Engine::step(), and read a gradient there with Engine::full_grad()");
}

}  // namespace

torch::Tensor Lamb::step(LossClosure /*closure*/) {
  fail("aliquot::Lamb steps through the Engine that aliquot::prepare returns");
}

EmptyWeights::EmptyWeights() {
  begin_empty_weights();
}

EmptyWeights::~EmptyWeights() {
  end_empty_weights();
}

torch::Tensor untile(const torch::Tensor& tensor) {
  tiles::untile(tensor);
  return tensor;
}

struct Engine::State {
  torch::nn::Module& model;
  std::optional<CppOptimizer> optimizer;
  std::shared_ptr<Runtime> runtime;

  const CppOptimizer& trained_by() const {
    if (!optimizer) fail("this model was prepared with no optimizer, so it cannot step");
    return *optimizer;
  }
};

Engine::Engine(torch::nn::Module& model, torch::optim::Optimizer* optimizer, const Options& options,
               const Example& example) {
  const Config config = resolve(options);
  auto tensors = c10::fmap(entries_of(model), [](const NamedTensor& each) { return each.tensor; });
  const at::Device device = select_device(
      options.device, tensors.empty() ? at::kCPU : tensors.front().device(), read_launch().rank);
  tensors.insert(tensors.begin(), at::empty({0}, device));
  const int64_t held = config.memory ? held_before(tensors) : 0;
  // The runtime gives buffers their memory.
  DeferredMove buffers(config.moves_model ? model.buffers() : std::vector<at::Tensor>(), device);
  std::optional<CppOptimizer> adapted;
  ModelSpec spec{
      listed(model.named_parameters()), listed(model.named_buffers()), {}, {entries_of(model)}};
  if (optimizer != nullptr) spec.optimizers.push_back(adapted.emplace(*optimizer).describe());
  if (example) spec.example = [&] { return example().value; };
  spec.device = device;
  const auto measured = [&](const std::shared_ptr<Runtime>&) -> std::optional<ExampleSpec> {
    if (!config.memory) return std::nullopt;
    return ExampleSpec{leave_stage, [] { return 0; }, held};
  };
  state_.reset(new State{model, adapted,
                         prepare_runtime(join_job(config, device), spec, options, measured)});
  buffers.commit();
  finish_deferred(Tape::Fidelity::kQuick);
  state_->runtime->follow_optimizer(
      [state = state_.get()] { return state->trained_by().describe(); });
  if (adapted) state_->runtime->view()->before_gradients_are_gathered(refuse_plain_step);
  for (const auto& [name, tensor] : spec.parameters) {
    if (adapted && !adapted->runs_whole() && !state_->runtime->owns(tensor)) {
      optimizer->state().erase(tensor_id(tensor));
    }
  }
}

Engine prepare(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const Options& options,
               const Example& example) {
  return {model, &optimizer, options, example};
}

Engine prepare(torch::nn::Module& model, const Options& options, const Example& example) {
  return {model, nullptr, options, example};
}

Plan plan(const std::function<ModelAndExample()>& build, const Cluster& cluster,
          const PlanOptions& options) {
  const auto describe = [&](const std::string&) {
    const ModelAndExample built = build();
    if (!built.model || !built.example)
      fail<OptionError>("the function that builds the model must give it and its example");
    ModelSpec spec{
        listed(built.model->named_parameters()), listed(built.model->named_buffers()), {}};
    spec.example = [built] { return built.example().value; };
    return PlannedModel{spec};
  };
  return plan_model({describe, "a module"}, cluster, options);
}

void Engine::step() {
  for (const auto& [name, tensor] : listed(state_->model.named_parameters())) {
    if (tensor.grad().defined() && !find_tag(tensor.grad())) refuse_late_parameter(name, tensor);
  }
  state_->runtime->step(state_->trained_by().describe(), listed(state_->model.named_buffers()));
}

void Engine::zero_grad() {
  state_->trained_by().get().zero_grad();
  state_->runtime->passes().gradients_cleared();
}

double Engine::run_batches(bool training, const Batches& batches) {
  const StepInput input{batches.count, batches.loss_of, leave_stage, batches.tensors,
                        [this] { return listed(state_->model.named_buffers()); }};
  if (!training) {
    drain("eval_step()");
    return state_->runtime->passes().eval_step(input);
  }
  state_->trained_by();
  return state_->runtime->passes().train_step(input, [this] { step(); });
}

void Engine::drain(const std::string& call) {
  state_->runtime->passes().drain([this] { step(); }, call);
}

torch::OrderedDict<std::string, torch::Tensor> Engine::full_state_dict() {
  drain("full_state_dict()");
  const NamedTensors entries = entries_of(state_->model);
  const std::vector<at::Tensor> copies = state_->runtime->view()->full_state_dict(entries);
  torch::OrderedDict<std::string, torch::Tensor> dictionary;
  for (size_t i = 0; i < entries.size(); ++i) dictionary.insert(entries[i].name, copies[i]);
  return dictionary;
}

std::filesystem::path Engine::save(const std::filesystem::path& folder, const Extra& extra,
                                   const SaveOptions& options) {
  refuse_nested_call("save()");
  drain("save()");
  TrainingState state{entries_of(state_->model)};
  if (state_->optimizer) state.optimizers.push_back(state_->optimizer->state());
  state.extra = to_document(extra, "extra");
  return state_->runtime->checkpointer()->save(folder, state, options);
}

std::optional<std::filesystem::path> Engine::save_if_preempted(const std::filesystem::path& folder,
                                                               const Extra& extra,
                                                               std::optional<int64_t> keep,
                                                               const std::vector<int>& signals) {
  const std::vector<int> arrived = state_->runtime->agree_on_signals(signals);
  if (arrived.empty()) return std::nullopt;
  std::filesystem::path saved = save(folder, extra, {keep});
  forget_signals(arrived);
  return saved;
}

void Engine::wait_for_save() {
  state_->runtime->checkpointer()->wait_for_save();
}

std::optional<Extra> Engine::load(const std::filesystem::path& folder, const LoadOptions& options) {
  refuse_nested_call("load()");
  drain("load()");
  Runtime& runtime = *state_->runtime;
  TrainingState state{entries_of(state_->model)};
  const bool resuming = state_->optimizer && !options.weights_only;
  if (resuming) state.optimizers.push_back(state_->optimizer->state());
  const auto buffers = state_->model.named_buffers();
  for (const auto& buffer : buffers) {
    if (buffer.value().defined() && buffer.value().numel() == 0) state.open.insert(buffer.key());
  }
  const std::optional<TrainingState> loaded =
      runtime.checkpointer()->load(folder, state, options.missing_ok);
  if (!loaded) return std::nullopt;

  for (const auto& [name, value] : loaded->entries) {
    const at::Tensor& buffer = buffers[name];
    if (buffer.sizes() != value.sizes()) buffer.set_data(value.to(buffer.options()));
  }
  if (resuming) {
    state_->optimizer->restore(loaded->optimizers.front(),
                               [&](const at::Tensor& tensor) { return runtime.owns(tensor); });
  }
  return from_document(loaded->extra);
}

double Engine::grad_norm() {
  return state_->runtime->view()->grad_norm();
}

torch::Tensor Engine::full_grad(const std::string& name) {
  return state_->runtime->view()->full_grad(name);
}

void Engine::gathered(const std::function<void()>& body) {
  drain("gathered()");
  state_->runtime->view()->enter_gathered(std::nullopt);
  try {
    body();
  } catch (...) {
    state_->runtime->view()->leave_gathered(false);
    throw;
  }
  state_->runtime->view()->leave_gathered(true);
}

std::vector<Peak> Engine::record(const std::function<void()>& body, const ReportFiles& files) {
  Recording recording(*state_->runtime, files);
  body();
  return recording.finish();
}

RankLayout Engine::layout() const {
  return state_->runtime->layout();
}

Stats Engine::stats() const {
  return state_->runtime->stats();
}

}  // namespace aliquot
