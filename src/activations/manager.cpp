#include "activations/manager.h"

#include <c10/core/GradMode.h>

#include "activations/activation_layer.h"
#include "activations/pass.h"
#include "base/error.h"
#include "base/process_wide.h"
#include "dispatch/out_of_memory.h"
#include "internals/backward.h"

namespace aliquot {
namespace {

/// With no plan, a pass keeps what it saves until that is this share of the room for tensors.
constexpr int64_t kKeptDivisor = 3;

/// Never freed, as operators still run after a thread's objects have been destroyed at exit.
struct ThreadState {
  /// Set from the first use of a weight until backward begins.
  std::shared_ptr<Pass> forward;
  /// Set from the start of backward until the first operator after it.
  std::weak_ptr<ActivationManager> backward;
};

thread_local ThreadState* thread_state = nullptr;

/// Each model's operators follow its own activation policy, but a budget holds for all that follow
/// it in a pass, until a model with a budget as tight is used.
bool takes_over(const ActivationManager& next, const ActivationManager& current) {
  return &next != &current && next.limits.budget <= current.limits.budget;
}

/// Gives each primitive, and each tensor that it saves, to the forward pass that it belongs to.
class PassLayer final : public ActivationLayer, public ProcessState {
 public:
  /// A forked process has none of the threads that copy.
  void in_forked_child() override { forked_ = true; }

  void add(const std::shared_ptr<ActivationManager>& manager) {
    const std::lock_guard lock(values_mutex());
    if (forked_.exchange(false)) managers_.clear();
    std::erase_if(managers_, [](const auto& weak) { return weak.expired(); });
    managers_.push_back(manager);
  }

  void run(Call& call, const Next& next) override {
    forked_ ? next(call) : ActivationLayer::run(call, next);
  }

  void before_unseen_write(const at::Tensor& tensor) override {
    if (!forked_) ActivationLayer::before_unseen_write(tensor);
  }

  SavedHooks saved_tensor_hooks() override {
    const bool in_forward =
        !forked_ && !in_backward() && thread_state != nullptr && thread_state->forward;
    return in_forward ? thread_state->forward->hooks() : nullptr;
  }

 private:
  void follow_raw_accesses() override { Pass::follow_raw_accesses(); }

  void run_primitive(Call& call, const Next& next) override {
    if (thread_state == nullptr) thread_state = new ThreadState();
    const std::shared_ptr<ActivationManager> in_backward_of = follow_passes(call);
    if (const std::shared_ptr<Pass> pass = thread_state->forward)
      return pass->run(call, next, in_dropout());
    if (call.info.is_mutable) {
      for (const Operand& operand : call.operands()) {
        if (operand.is_written()) before_unseen_write(operand.tensor);
      }
    }
    const Meter::Enforced enforced(
        in_backward_of && in_backward_of->ceiling ? &*in_backward_of->ceiling : nullptr);
    next(call);
  }

  /// Begins and ends this thread's pass. Gives the manager whose backward pass is running, if any.
  std::shared_ptr<ActivationManager> follow_passes(const Call& call) {
    auto& [forward, backward] = *thread_state;
    if (in_backward()) {
      // A backward pass that builds a graph, as for a gradient penalty, is part of forward.
      if (forward && !c10::GradMode::is_enabled()) {
        backward = forward->manager();
        std::exchange(forward, nullptr)->end_forward();
      }
      return backward.lock();
    }
    if (forward ? forward->has_saved() && forward.use_count() == 1 : !backward.expired())
      end_pass();
    const ShardedParams* params = call.first_weight().params;
    if (params == nullptr || !c10::GradMode::is_enabled()) return nullptr;
    const std::lock_guard lock(values_mutex());
    for (const auto& weak : managers_) {
      std::shared_ptr<ActivationManager> manager = weak.lock();
      if (!manager || manager->params != params) continue;
      if (forward && !takes_over(*manager, *forward->manager())) break;
      end_pass();
      forward = std::make_shared<Pass>(manager);
    }
    return nullptr;
  }

  std::atomic<bool> forked_ = false;
  std::vector<std::weak_ptr<ActivationManager>> managers_;
};

}  // namespace

std::shared_ptr<ActivationManager> ActivationManager::create(const ShardedParams& params,
                                                             at::Device device,
                                                             ActivationPolicy policy,
                                                             std::shared_ptr<Tier> tier,
                                                             std::shared_ptr<tiles::Tiler> tiler) {
  auto manager = std::make_shared<ActivationManager>(params, device, policy, std::move(tier),
                                                     std::move(tiler));
  process_wide<PassLayer>().add(manager);
  // Installed for good, as the values of a pass may outlive its model.
  [[maybe_unused]] static const auto* const kInstalled =
      new InstalledLayer(process_wide<PassLayer>());
  // The manager's passes may outlive the model, and another model may come to have its address.
  return {manager.get(), [manager](ActivationManager*) mutable {
            if (thread_state != nullptr && thread_state->forward &&
                thread_state->forward->manager() == manager)
              end_pass();
            if (manager->tiler) manager->tiler->forget_model();
            std::exchange(manager, nullptr)->params = nullptr;
          }};
}

void ActivationManager::enforce(std::optional<Follower> plan, bool whole, const MemoryLimits& given,
                                const std::string& refusal) {
  follower = std::move(plan);
  planned_whole = whole;
  limits = given;
  // The tiler's copies of these may be called after the manager has gone.
  const std::weak_ptr<ActivationManager> weak = weak_from_this();
  const auto relieve = [weak](int64_t bytes) {
    const std::shared_ptr<ActivationManager> self = weak.lock();
    if (self && self->tiler) bytes -= self->tiler->workspace()->relieve(bytes);
    if (!self || bytes <= 0) return;
    const std::lock_guard lock(values_mutex());
    self->swapper.relieve(bytes);
  };
  const auto refuse = [weak, refusal](int64_t excess) {
    const std::shared_ptr<ActivationManager> self = weak.lock();
    // What the program keeps of an evaluation's results is its own data.
    if (!self || (self->tiler && excess <= self->tiler->followed_bytes())) return;
    ++out_of_memory_count;
    fail(refusal);
  };
  ceiling = {limits.tensors, relieve, refuse, meter.count()};
  if (!tiler) return;
  tiler->ceiling = ceiling;
  tiler->workspace()->bounds = limits.for_tiles([weak, limits = limits] {
    const std::shared_ptr<ActivationManager> self = weak.lock();
    return self ? limits.free_beside(self->meter) : 0;
  });
  tiler->reachable_bytes = [weak] {
    const std::shared_ptr<ActivationManager> self = weak.lock();
    if (!self) return INT64_MAX;
    return self->limits.tensors - self->meter.live() +
           self->tiler->workspace()->cache.evictable_bytes() +
           (self->swapper.tier() != nullptr ? self->account->held().total() : 0);
  };
}

ActivationPolicy ActivationManager::unplanned_policy() const {
  if (!ceiling) return activation_policy;
  if (account->held().total() < limits.tensors / kKeptDivisor) return {};
  const bool swap = swapper.tier() != nullptr;
  return {activation_policy.recompute && !swap, swap};
}

tiles::Trigger ActivationManager::trigger() const {
  const bool fits = follower && planned_whole && !follower->cannot_fit(limits.tensors);
  return fits ? tiles::Trigger::kLastResort : tiles::Trigger::kLarge;
}

std::shared_ptr<ActivationManager> end_pass() {
  if (thread_state == nullptr) return nullptr;
  tiles::Tiler::leave_pass();
  std::shared_ptr<ActivationManager> in_forward;
  if (const std::shared_ptr<Pass> pass = std::exchange(thread_state->forward, nullptr)) {
    in_forward = pass->manager();
    pass->end_forward();
    in_forward->meter.stop();
  }
  if (const auto manager = std::exchange(thread_state->backward, {}).lock()) manager->meter.stop();
  return in_forward;
}

void resume_backward(const std::shared_ptr<ActivationManager>& manager) {
  end_pass();
  thread_state->backward = manager;
  manager->meter.start();
  if (manager->tiler) manager->tiler->enter_pass(manager->trigger());
}

}  // namespace aliquot
