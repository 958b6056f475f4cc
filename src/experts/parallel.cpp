#include "experts/parallel.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <ATen/autocast_mode.h>
#include <c10/util/Synchronized.h>
#include "base/error.h"
#include "internals/keys.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

constexpr const char* kOperator = "aliquot::experts";

/// What this thread's next call of that operator is to do.
thread_local const std::function<TensorList()>* body_of_call = nullptr;

c10::Synchronized<std::set<ExpertParallel*>>& living_experts() {
  // Never destroyed, as a model may outlive the process's statics.
  static auto* all = new c10::Synchronized<std::set<ExpertParallel*>>;
  return *all;
}

class ExpertLayer final : public Layer {
 public:
  ExpertLayer() : Layer(Place::kExperts, Interest::kWritesAndDescriptors) {}

  void run(Call& call, const Next& next) override {
    if (call.info.is_aten || call.name() != kOperator) return next.ignore(call);
    // What the ranks compute inside differs between them.
    const HiddenFrom unshared(Place::kContextParallel);
    call.finish({(*body_of_call)()});
  }
};

const c10::OperatorHandle& experts_operator() {
  static const c10::OperatorHandle kHandle = [] {
    // Never destroyed, which would take the operator away again.
    auto* library =
        new torch::Library(torch::Library::FRAGMENT, "aliquot", std::nullopt, __FILE__, __LINE__);
    library->def("experts(Tensor[] inputs, Tensor weight) -> Tensor[]");
    return c10::Dispatcher::singleton().findSchemaOrThrow(kOperator, "");
  }();
  return kHandle;
}

}  // namespace

ExpertParallel::ExpertParallel(const std::shared_ptr<ShardedParams>& params,
                               const std::shared_ptr<Mesh>& mesh, std::vector<ExpertModule> modules)
    : layer_(process_layer<ExpertLayer>()),
      params_(params),
      device_(mesh->device()),

      shares_samples_(mesh->grid().context > 1),
      modules_(std::move(modules)) {
  if (const Axis* axis = mesh->find(Dims::kExpert)) ranks_ = {mesh, axis};
  living_experts().withLock([&](auto& all) { all.insert(this); });
}

ExpertParallel::~ExpertParallel() {
  living_experts().withLock([&](auto& all) { all.erase(this); });
}

std::pair<std::shared_ptr<ExpertParallel>, int> ExpertParallel::of(const at::Tensor& parameter) {
  const std::optional<Tag> tag = parameter.defined() ? find_tag(parameter) : std::nullopt;
  const std::shared_ptr<ShardedParams> params = tag ? tag->owner.lock() : nullptr;
  std::pair<std::shared_ptr<ExpertParallel>, int> found;
  if (!tag || !params) return found;
  living_experts().withLock([&](const auto& all) {
    for (ExpertParallel* each : all) {
      if (each->params_.lock() != params) continue;
      for (int module = 0; module < std::ssize(each->modules_); ++module) {
        if (std::ranges::count(each->modules_[module].parameters, tag->parameter) > 0)
          found = {each->weak_from_this().lock(), module};
      }
    }
  });
  return found;
}

int ExpertParallel::find(const std::string& name) const {
  const auto found = std::ranges::find(modules_, name, &ExpertModule::name);
  if (found != modules_.end()) return static_cast<int>(found - modules_.begin());
  fail("experts= has not divided a module '", name, "'; it has ",
       modules_.empty() ? "none" : list_some(transformed(modules_, &ExpertModule::name), 4));
}

TensorList ExpertParallel::as_one_operator(int module, const TensorList& inputs,
                                           const std::function<TensorList()>& body) const {
  intercept_this_thread();
  const std::function<TensorList()> on_whole_inputs = [&] {
    for (const at::Tensor& input : inputs) make_whole(input);
    return body();
  };
  const auto restore = c10::make_scope_exit([outer = body_of_call] { body_of_call = outer; });
  body_of_call = &on_whole_inputs;
  torch::jit::Stack stack{inputs,
                          params()->weights().user_tensor(modules_[module].parameters.front())};
  experts_operator().callBoxed(stack);
  return stack.front().toTensorVector();
}

std::shared_ptr<ShardedParams> ExpertParallel::params() const {
  std::shared_ptr<ShardedParams> alive = params_.lock();
  if (!alive)
    fail("these experts' model has been freed, or sharded again since their forward pass");
  return alive;
}

bool ExpertParallel::trains(int module) const {
  const Weights& weights = params()->weights();
  return c10::GradMode::is_enabled() && std::ranges::any_of(modules_[module].uncut, [&](int each) {
           return weights.user_tensor(each).requires_grad();
         });
}

std::vector<ExpertParallel::Arrival> ExpertParallel::meet(int module, Arrival own) const {
  Weights& weights = params()->weights();
  if (weights.edits().is_open() || !in_lockstep_) return {};
  // A hook is to see the gradient of this rank's tokens.
  const auto is_hooked = [&](int each) { return has_gradient_hooks(weights.user_tensor(each)); };
  if (c10::GradMode::is_enabled() && std::ranges::any_of(modules_[module].parameters, is_hooked))
    own.terms.clear();
  if (!own.terms.empty()) own.terms += concat(" ", module, " ", modes(), " ", trains(module));
  const Stopwatch watch(params()->shards().times().wait);
  std::vector<Arrival> all =
      ranks_ ? ranks_->try_all_gather_object("a layer of experts", own) : std::vector{own};
  const bool agree =
      !own.terms.empty() && std::ranges::count(all, own.terms, &Arrival::terms) == size();
  return agree ? all : std::vector<Arrival>();
}

TokenDispatcher ExpertParallel::dispatcher_for(int module) const {
  // Ranks bring different numbers of experts' gradients, and the rounds that follow must pair up.
  const auto fence = [self = shared_from_this()] {
    self->params()->shards().communicator().sequencer().enqueue(
        {RequestKind::kFence, 0, "a layer of experts"});
  };
  return {ranks_, modules_[module].name, device_, fence};
}

TensorList ExpertParallel::finish(int module, TokenDispatcher& dispatcher,
                                  const TensorList& results) const {
  return dispatcher.finish(results, [self = shared_from_this(), module] {
    const ExpertModule& own = self->modules_[module];
    const char* remedy = "; call backward() and read .grad, or leave experts= out";
    if (c10::GradMode::is_enabled())
      fail("create_graph=True cannot pass through '", own.name, "', whose tokens travel", remedy);
    const auto& chosen = *torch::autograd::get_current_graph_task_exec_info();
    const Weights& weights = self->params()->weights();
    for (size_t i = 0; !chosen.empty() && i < own.parameters.size(); ++i) {
      const auto found =
          chosen.find(try_get_grad_accumulator(weights.user_tensor(own.parameters[i])).get());
      if (found == chosen.end() || !found->second.captures_) continue;
      fail("torch.autograd.grad cannot give the gradient of '", weights.name(own.parameters[i]),
           "', as its tokens' ranks do not compute it", remedy);
    }
  });
}

std::string ExpertParallel::modes() const {
  const at::DeviceType type = device_.type();
  return concat(c10::GradMode::is_enabled(), " ",
                at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type)
                                                        : at::ScalarType::Undefined);
}

}  // namespace aliquot
