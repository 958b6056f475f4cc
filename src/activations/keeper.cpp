// Hands each operator and saved tensor to the pass or the probe that it belongs to.
#include "activations/keeper.h"

#include "dispatch/out_of_memory.h"

#include <c10/core/GradMode.h>
#include <pthread.h>

#include "activations/pass.h"
#include "activations/probe.h"
#include "activations/raw_access.h"
#include "base/error.h"
#include "internals/backward.h"

namespace aliquot {
namespace {

/// Never freed, as operators still run after a thread's objects have been destroyed at exit.
struct ThreadState {
  /// From a use of a weight until backward.
  std::shared_ptr<Pass> forward;
  /// From then until the first operator after it.
  std::weak_ptr<Keeper> backward;
};

thread_local ThreadState* thread_state = nullptr;
thread_local Probe* probe_of_this_thread = nullptr;
/// An accelerator's backward pass runs on autograd's threads.
std::atomic<Probe*> accelerators_probe = nullptr;

/// Each model's operators are treated as it asks, but a budget holds for all that follow it in a
/// pass, until a model with a budget as tight is used.
bool takes_over(const Keeper& next, const Keeper& current) {
  return &next != &current && next.limits.budget <= current.limits.budget;
}

class Router final : public Watcher {
 public:
  static Router& get() {
    static Router* const kRouter = [] {
      auto* router = new Router();
      // A forked process has none of the threads that copy.
      ::pthread_atfork(nullptr, nullptr, [] { get().forked_ = true; });
      set_watcher(*router);
      return router;
    }();
    return *kRouter;
  }

  void add(const std::shared_ptr<Keeper>& keeper) {
    const std::lock_guard lock(values_mutex());
    if (forked_.exchange(false)) keepers_.clear();
    std::erase_if(keepers_, [](const auto& weak) { return weak.expired(); });
    keepers_.push_back(keeper);
  }

  void run(const OperatorCall& call) override {
    if (forked_ || InsideOperator::is_set()) return call.run();
    if (Probe* probe = this_threads_probe()) {
      probe->follow_raw_accesses();
    } else {
      Pass::follow_raw_accesses();
    }
    if (call.op.operator_name().name == "aten::_has_compatible_shallow_copy_type") {
      const at::Tensor& tensor = call.arguments().front().toTensor();
      const InsideOperator inside;
      if (Probe* probe = this_threads_probe()) probe->before_replacing(tensor);
      with_plain(tensor, follow_object);
    }
    if (!is_primitive(call)) return call.run();
    const InsideOperator inside;
    const TrustedAccess by_the_kernel(declares_its_writes(call) ? call.arguments() : Arguments());
    if (Probe* probe = this_threads_probe()) return probe->run(call);

    if (thread_state == nullptr) thread_state = new ThreadState();
    const std::shared_ptr<Keeper> in_backward_of = follow_passes(call);
    if (const std::shared_ptr<Pass> pass = thread_state->forward) return pass->run(call);
    if (any_values() && may_write(call)) {
      for (const auto& [tensor, use] : Operands(call).tensors) {
        if (use != Operands::Use::kRead) with_plain(tensor, part_with_value);
      }
    }
    const Meter::Enforced enforced(
        in_backward_of && in_backward_of->ceiling ? &*in_backward_of->ceiling : nullptr);
    call.run();
  }

  void before_write(const at::Tensor& tensor) override {
    const InsideOperator inside;
    if (!forked_) with_plain(tensor, part_with_value);
  }

  SavedHooks hooks() override {
    if (forked_ || in_backward()) return nullptr;
    if (Probe* probe = this_threads_probe()) return probe->hooks();
    return thread_state != nullptr && thread_state->forward ? thread_state->forward->hooks()
                                                            : nullptr;
  }

 private:
  static Probe* this_threads_probe() {
    return probe_of_this_thread != nullptr || !in_backward() ? probe_of_this_thread
                                                             : accelerators_probe.load();
  }

  static bool may_write(const OperatorCall& call) {
    return call.op.schema().is_mutable() || communicates(call.role) ||
           call.op.operator_name().name.find("batch_norm") != std::string::npos;
  }

  static void with_plain(const at::Tensor& tensor, void (*action)(const at::Tensor&)) {
    if (!any_values() || !is_plain(tensor)) return;
    const std::lock_guard lock(values_mutex());
    action(tensor);
  }

  /// Begins and ends this thread's pass. Gives the keeper whose backward pass is running, if any.
  std::shared_ptr<Keeper> follow_passes(const OperatorCall& call) {
    auto& [forward, backward] = *thread_state;
    if (in_backward()) {
      // One that builds a graph, as for a gradient penalty, is part of the forward pass.
      if (forward && !c10::GradMode::is_enabled()) {
        backward = forward->keeper();
        std::exchange(forward, nullptr)->end_forward();
      }
      return backward.lock();
    }
    if (forward ? forward->has_saved() && forward.use_count() == 1 : !backward.expired())
      end_pass();
    if (call.binding == nullptr || !c10::GradMode::is_enabled()) return nullptr;
    const std::lock_guard lock(values_mutex());
    for (const auto& weak : keepers_) {
      std::shared_ptr<Keeper> keeper = weak.lock();
      if (!keeper || keeper->binding != call.binding) continue;
      if (forward && !takes_over(*keeper, *forward->keeper())) break;
      end_pass();
      forward = std::make_shared<Pass>(keeper);
    }
    return nullptr;
  }

  std::atomic<bool> forked_ = false;
  std::vector<std::weak_ptr<Keeper>> keepers_;
};

}  // namespace

std::shared_ptr<Keeper> Keeper::create(const Binding& binding, at::Device device,
                                       Treatment treatment, std::shared_ptr<Tier> tier) {
  auto keeper = std::make_shared<Keeper>(binding, device, treatment, std::move(tier));
  Router::get().add(keeper);
  // Its passes may outlive the model, and another model may come to have that address.
  return {keeper.get(), [keeper](Keeper*) mutable {
            if (thread_state != nullptr && thread_state->forward &&
                thread_state->forward->keeper() == keeper)
              end_pass();
            std::exchange(keeper, nullptr)->binding = nullptr;
          }};
}

void Keeper::enforce(Follower plan, Limits given, const std::string& refusal) {
  follower = std::move(plan);
  limits = given;
  ceiling = {limits.tensors,
             [this](int64_t bytes) {
               const std::lock_guard lock(values_mutex());
               swapper.relieve(bytes);
             },
             [refusal] {
               note_out_of_memory();
               fail(refusal);
             }};
}

void end_pass() {
  if (thread_state == nullptr) return;
  if (const std::shared_ptr<Pass> pass = std::exchange(thread_state->forward, nullptr)) {
    pass->end_forward();
    pass->keeper()->meter.stop();
  }
  if (const auto keeper = std::exchange(thread_state->backward, {}).lock()) keeper->meter.stop();
}

std::shared_ptr<Keeper> suspend_pass() {
  if (thread_state == nullptr || !thread_state->forward) return nullptr;
  std::shared_ptr<Keeper> keeper = thread_state->forward->keeper();
  end_pass();
  return keeper;
}

void resume_backward(const std::shared_ptr<Keeper>& keeper) {
  end_pass();
  thread_state->backward = keeper;
  keeper->meter.start();
}

std::shared_ptr<void> watch_with(Probe& probe, at::Device device) {
  end_pass();
  Router::get();
  probe_of_this_thread = &probe;
  if (!device.is_cpu()) accelerators_probe = &probe;
  return {nullptr, [](void*) { accelerators_probe = probe_of_this_thread = nullptr; }};
}

}  // namespace aliquot
