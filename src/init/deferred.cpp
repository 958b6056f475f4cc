#include "init/deferred.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "base/transformed.h"
#include "dispatch/layer.h"
#include "graph/operands.h"
#include "init/deferral.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/buffer.h"

namespace aliquot::deferring {
namespace {

/// The largest argument that is copied onto the tape; with a larger one, the result stays real.
constexpr size_t kLargestConstant = 64 * kKiB;

/// A random number that is drawn after the block is a plain program's only if the initialisation
/// runs first. Past this that takes minutes, which `weights=` is meant to spare.
constexpr int64_t kMostDrawsToCatchUp = int64_t{1} << 30;

/// After so many, a tensor keeps its memory. Adapters that start from a weight read it a few times.
constexpr int kMostReplays = 8;

/// How many blocks of `empty_weights` this thread is in.
thread_local int building = 0;

/// A library's operator may have effects that its schema does not show. Quantisers' do not.
bool is_replayable(const Call& call) {
  if (call.info.is_aten) return call.name() != "aten::set_";
  return !call.op.schema().is_mutable() &&
         (call.name().starts_with("bitsandbytes::") || call.name().starts_with("torchao::"));
}

/// One call of an operator that needs its arguments' data.
class DeferredCall {
 public:
  /// With `borrowing`, the tape keeps the tensors that it cannot make, and no copies of them.
  explicit DeferredCall(Call& call, bool borrowing = false)
      : call_(call), uses_(call.operands().begin(), call.operands().end()), borrowing_(borrowing) {}

  /// False if the call is to run as it would without this layer.
  bool handle(const Next& next) {
    // One that may copy instead, as `to` and `reshape` do, calls another operator for that.
    if (std::ranges::count(uses_, Usage::kView, &Operand::usage) > 0) return false;
    // So does a tensor subclass, on the tensors inside it.
    const auto is_subclass = [](const Operand& use) {
      return use.tensor.key_set().has(c10::DispatchKey::Python);
    };
    if (std::ranges::any_of(uses_, is_subclass)) return false;
    for (const Operand& use : uses_) {
      // C++ has no hook for a new parameter, but its initialisation gives it away.
      if (building > 0 && writes(use) && use.tensor.requires_grad() && use.tensor.is_leaf())
        defer(use.tensor);
    }
    const auto deferred = [](const Operand& use) { return is_deferred(use.tensor); };
    const bool any_deferred = std::ranges::any_of(uses_, deferred);
    if (building == 0 && !any_deferred) {
      catch_up_after_the_block();
      return false;
    }

    const bool some = std::ranges::any_of(
        uses_, [&](const Operand& use) { return writes(use) && deferred(use); });
    // Recording would keep a copy of outside data at every step of a loop that keeps an average.
    const auto needs_real = [&](const Operand& use) {
      return !deferred(use) && (writes(use) || (building == 0 && use.tensor.dim() > 0));
    };
    if (!is_replayable(call_) || (some && std::ranges::any_of(uses_, needs_real))) {
      for (const Operand& use : uses_) make_real(use.tensor);
      return false;
    }
    const HiddenFrom inside(Place::kDeferredInit);
    if (building == 0 && !some) keep_what_is_in_use();
    if (!(some && skip_write()) && !(any_deferred && skip_copy())) run(some, next);
    return true;
  }

  /// Defers the result of a copy, so that deepcopy and `model.to(...)` take no memory either.
  bool skip_copy() {
    if (call_.name() != "aten::clone" && call_.name() != "aten::_to_copy") return false;
    const at::Tensor& self = uses_[0].tensor;
    const auto device = named_argument(call_, "device").toOptional<at::Device>();
    if (!call_.op.operator_name().overload_name.empty() || self.is_conj() || self.is_neg() ||
        is_recorded(self) || (device && device->is_meta())) {
      return false;
    }
    const auto dtype = named_argument(call_, "dtype").toOptional<at::ScalarType>();
    const auto format = named_argument(call_, "memory_format").toOptional<at::MemoryFormat>();
    const at::Tensor like = at::empty_like(
        at::empty_strided(self.sizes(), self.strides(), self.options().device(at::kMeta)),
        at::TensorOptions(dtype.value_or(self.scalar_type())),
        format.value_or(at::MemoryFormat::Preserve));
    if (like.numel() == 0) return false;
    const c10::Storage storage =
        new_storage(static_cast<int64_t>(like.nbytes()), device.value_or(self.device()));
    const int step = *record(true, true);
    Tracked& tracked = track(storage, step);
    deferral().tape.set_results(step, {tracked.version.storage});
    drop_memory(tracked, storage);
    call_.finish({view_storage(storage, like.scalar_type(), like)});
    return true;
  }

 private:
  /// Running statistics are left out: no schema says that they are written.
  static bool writes(const Operand& use) { return use.usage >= Usage::kUpdate; }

  /// A model that runs without being prepared would be read from its files again in every pass.
  void keep_what_is_in_use() const {
    if (call_.name() == "aten::clone") return;
    for (const Operand& use : uses_) {
      Tracked* tracked = is_deferred(use.tensor) ? find_tracked(use.tensor) : nullptr;
      if (tracked != nullptr && !tracked->has_memory && ++tracked->later_replays > kMostReplays)
        make_real(use.tensor);
    }
  }

  void catch_up_after_the_block() const {
    if (deferral().tape.skipped_draws() > kMostDrawsToCatchUp) return;
    try {
      deferral().tape.catch_up(call_.generator());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // A faulty initialisation is for `prepare` to report, not for every later random operator.
    }
  }

  /// Gives the call's step on the tape; or nothing if it is not `required`, and would need a large
  /// copy or could not be run again.
  std::optional<int> record(bool required, bool skipped) {
    std::vector<Tape::Operand> operands;
    for (const Operand& use : uses_) {
      const Tracked* tracked = find_unchanged(use.tensor);
      if (tracked == nullptr && !required &&
          (writes(use) || !is_tapeable(use.tensor) || use.tensor.nbytes() > kLargestConstant)) {
        return std::nullopt;
      }
      operands.push_back(tracked == nullptr
                             ? Tape::Operand{.borrowed = borrowing_}
                             : Tape::Operand{tracked->version, use.usage == Usage::kOverwrite});
    }
    return deferral().tape.record(call_, std::move(operands), skipped);
  }

  /// Records an in-place call without running it. False if it has to run.
  bool skip_write() {
    const auto& returns = call_.op.schema().returns();
    const auto in_use = [](const Operand& use) {
      return writes(use) && find_tracked(use.tensor)->has_memory;
    };
    if (call_.op.hasTag(at::Tag::inplace_view) || returns.size() > 1 ||
        (!returns.empty() && (returns[0].alias_info() == nullptr || !writes(uses_[0]))) ||
        std::ranges::any_of(call_.op.schema().arguments(), &c10::Argument::is_out) ||
        std::ranges::any_of(uses_, in_use)) {
      return false;
    }
    const int step = *record(true, true);
    for (const Operand& use : uses_) {
      if (writes(use)) find_tracked(use.tensor)->version.step = step;
    }
    call_.finish(returns.empty() ? torch::jit::Stack()
                                 : torch::jit::Stack{call_.arguments().front()});
    return true;
  }

  void run(bool writes_deferred, const Next& next) {
    std::vector<Operand> deferred = uses_;
    std::erase_if(deferred, [](const Operand& use) { return !is_deferred(use.tensor); });
    const auto weak = [](const Operand& use) { return use.tensor.storage().getWeakStorageImpl(); };
    if (!deferred.empty()) drop_materialized(transformed(deferred, weak));
    const auto lock_again = c10::make_scope_exit([&] {
      for (const Operand& use : deferred) {
        if (is_deferred(use.tensor)) lock_storage(use.tensor.storage(), kNoMemory);
      }
    });
    for (const Operand& use : deferred)
      materialize_storage(*find_tracked(use.tensor), use.tensor.storage());
    deferral().tape.catch_up(call_.generator());

    const bool uninitialized =
        call_.name() == "aten::empty" || call_.name() == "aten::empty_strided";
    const bool autocast = !local_keys().excluded_.has_all(c10::autocast_dispatch_keyset);
    std::optional<int> step;
    if (uninitialized && uses_.empty() && building > 0) {
      step = -1;
    } else if (writes_deferred || (building > 0 && !autocast)) {
      step = record(writes_deferred, false);
    }
    next(call_);

    for (const Operand& use : uses_) {
      Tracked* tracked = writes(use) ? find_tracked(use.tensor) : nullptr;
      if (tracked == nullptr) continue;
      if (!step) {
        forget_deferred(use.tensor.storage());
        continue;
      }
      tracked->version.step = *step;
      if (!tracked->deferred) tracked->hash = contents_hash(use.tensor.storage());
    }
    if (step) track_results(*step);
    // A quantiser's scratch space is many times its result.
    if (!call_.info.is_aten) trim_heap();
  }

  void track_results(int step) {
    std::vector<int> storages;
    for_each_tensor(call_.results(), [&](size_t, const at::Tensor& result) {
      const auto is_source = [&](const Operand& use) {
        return lies_in(use.tensor, result.storage());
      };
      storages.push_back(-1);
      if (!is_tapeable(result) || find_tracked(result) != nullptr) return;
      if (std::ranges::any_of(uses_, is_source)) return;
      Tracked& tracked = track(result.storage(), step);
      tracked.hash = contents_hash(result.storage());
      storages.back() = tracked.version.storage;
      if (step >= 0) trim_heap_after(static_cast<int64_t>(result.nbytes()));
    });
    if (step >= 0) deferral().tape.set_results(step, std::move(storages));
  }

  Call& call_;
  /// A copy, as the layers below may rewrite the arguments.
  std::vector<Operand> uses_;
  bool borrowing_;
};

}  // namespace

void DeferredInitLayer::run(Call& call, const Next& next) {
  if (call.info.precedes_set_data && is_deferred(call.arguments().front().toTensor()))
    defer(call.arguments().back().toTensor());
  if (call.info.reads_data()) {
    const DeferralLock lock(deferral().mutex);
    if (DeferredCall(call).handle(next)) return;
  }
  next(call);
}

}  // namespace aliquot::deferring

namespace aliquot {

void begin_empty_weights() {
  intercept_this_thread();
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  deferring::tidy_up();
  ++deferring::building;
  if (++deferring::deferral().builders == 1) deferring::deferral().unpooled.emplace();
  deferring::deferral().activate();
}

void end_empty_weights() {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  --deferring::building;
  if (--deferring::deferral().builders == 0) deferring::deferral().unpooled.reset();
  deferring::tidy_up();
}

void defer(const at::Tensor& tensor) {
  if (!is_installed(Place::kDeferredInit)) return;
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  const Unintercepted plain;
  deferring::Tracked* tracked = deferring::find_unchanged(tensor);
  if (tracked != nullptr && !tracked->deferred && tensor.storage().nbytes() > 0)
    deferring::drop_memory(*tracked, tensor.storage());
}

bool is_deferred(const at::Tensor& tensor) {
  if (!is_installed(Place::kDeferredInit)) return false;
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  const deferring::Tracked* tracked = deferring::find_tracked(tensor);
  return tracked != nullptr && tracked->deferred;
}

void make_real(const at::Tensor& tensor) {
  if (!is_deferred(tensor)) return;
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  deferring::materialize_storage(*deferring::find_tracked(tensor), tensor.storage());
  forget_deferred(tensor.storage());
}

at::Tensor defer_copy(const at::Tensor& tensor, at::Device device) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_to_copy", "");
  const c10::IValue none;
  torch::jit::Stack stack{tensor, none, none, device, none, false, none};
  deferring::deferral().activate();
  Call copy(op, {}, stack);
  if (deferring::DeferredCall(copy, /*borrowing=*/true).skip_copy()) return stack.back().toTensor();
  return at::empty(tensor.sizes(), tensor.options().device(device));
}

at::Tensor value_of(const at::Tensor& tensor, Tape::Fidelity fidelity) {
  if (!is_deferred(tensor)) return tensor.detach();
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  return on_storage(tensor,
                    deferring::deferral().tape.replay(deferring::find_tracked(tensor)->version,
                                                      tensor.storage(), fidelity));
}

void forget_deferred(const c10::Storage& storage) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  deferring::deferral().tracked.erase(storage.getWeakStorageImpl());
}

void finish_deferred(Tape::Fidelity fidelity) {
  const deferring::DeferralLock lock(deferring::deferral().mutex);
  if (fidelity == Tape::Fidelity::kExact) deferring::deferral().tape.catch_up_all();
  deferring::tidy_up();
}

}  // namespace aliquot
