#include "activations/profiler.h"

#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "activations/activation_layer.h"
#include "activations/encoding.h"
#include "activations/manager.h"
#include "activations/saved.h"
#include "base/clock.h"
#include "base/error.h"
#include "dispatch/out_of_memory.h"
#include "dispatch/pass_context.h"
#include "graph/tracer.h"
#include "graph/undo.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/streams.h"
#include "memory/buffer.h"
#include "memory/resident.h"
#include "params/sharded_params.h"
#include "solver/encoded.h"

namespace aliquot {
namespace {

constexpr int64_t kFewestNamedElements = 4096;

/// Removes `leaf`'s post-accumulate hooks for as long as the result lasts.
std::shared_ptr<void> without_post_accumulate_hooks(const at::Tensor& leaf) {
  auto& hooks = post_acc_grad_hooks(leaf);
  if (!hooks) return nullptr;
  return {nullptr, [leaf, &hooks, users = hooks.release()](void*) { hooks.reset(users); }};
}

/// Runs a backward pass from which no leaf gets a gradient.
void dry_run_backward(const at::Tensor& loss, const Weights& weights) {
  std::vector<std::shared_ptr<void>> hooks;
  hooks.reserve(weights.count());
  for (int i = 0; i < weights.count(); ++i)
    hooks.push_back(without_post_accumulate_hooks(weights.tensor(i)));
  for (Node* node : reachable_from(gradient_edge(loss).function.get())) {
    if (!is_accumulator(node)) continue;
    hooks.push_back(without_post_accumulate_hooks(leaf_of(node)));
    hooks.push_back(add_passing_hook(node, [](const TensorList&) { return TensorList(1); }));
  }
  using torch::autograd::AnomalyMode;
  const auto put_back =
      c10::make_scope_exit([on = AnomalyMode::is_enabled(), nan = AnomalyMode::should_check_nan()] {
        AnomalyMode::set_enabled(on, nan);
      });
  AnomalyMode::set_enabled(false);
  torch::autograd::backward({loss}, {at::ones_like(loss)});
}

class Profiler final : public ActivationLayer, public std::enable_shared_from_this<Profiler> {
 public:
  Profiler(const ProfileSubject& subject, bool real_values)
      : subject_(subject), real_values_(real_values) {
    const auto relieve = [this](int64_t bytes) {
      if (workspace_) workspace_->relieve(bytes);
    };
    ceiling_ = {headroom_, relieve, [this](int64_t) { refuse(); }};
    follow_limits(meter_.uncounted());
  }

  bool gave_zeros() const { return gave_zeros_; }

  PassProfile take() {
    Trace& trace = profile_.trace;
    Meter::release_cached_pages();
    {
      end_pass();
      PassContext context = current_pass().with(shared_from_this());
      context.dry_run = true;
      const PassScope profiled(context);
      const std::shared_ptr<void> tiling = begin_tiling();
      follow_raw_accesses();
      for (const at::Tensor& tensor : subject_.lasting) undo_.guard(tensor);
      // Also after an error, so that `undo_` has all that was written.
      const auto last_accesses = c10::make_scope_exit([this] { follow_raw_accesses(); });
      const c10::AutoGradMode with_gradients(true);
      meter_.start();
      meter_.take_peak();
      const auto start = Clock::now();
      const at::Tensor loss = subject_.loss();
      follow_raw_accesses();
      charge_peak();
      tracer_.notice_frees();
      if (loss.requires_grad() && !trace.operators.empty()) {
        backward_at_ = static_cast<int>(trace.operators.size()) - 1;
        dry_run_backward(loss, subject_.params.weights());
        charge_peak();
      }
      trace.seconds = seconds_since(start);
    }
    meter_.stop();
    Meter::release_cached_pages();

    if (trace.operators.empty()) trace.operators.push_back({"the forward pass"});
    trace.operators.front().forward_peak =
        std::max(trace.operators.front().forward_peak, early_peak_);
    tracer_.finish();
    encode_saves(trace, encodable_);
    return std::move(profile_);
  }

  SavedHooks saved_tensor_hooks() override {
    if (in_backward() || profile_.trace.operators.empty()) return nullptr;
    const auto kept = std::make_shared<Kept>();
    const auto unpack = [kept, weak = weak_from_this()] {
      if (!kept->storage) return kept->tensor;
      const std::shared_ptr<Profiler> profiler = weak.lock();
      if (!profiler)
        fail("backward has reached a tensor that the model kept from example=; detach it");
      return on_storage(kept->tensor, profiler->placeholder_for(*kept));
    };
    return saved_hooks([this, kept](const at::Tensor& tensor) { pack(*kept, tensor); }, unpack);
  }

 private:
  /// What is kept of a saved tensor: the tensor, or else a meta tensor and a weak storage.
  struct Kept {
    at::Tensor tensor;
    std::optional<WeakStorage> storage = std::nullopt;
    int64_t bytes = 0;
    int saver = 0;
    /// The real values, if backward is to get them, wait in `allocation` or in `copy`.
    std::unique_ptr<Allocation> allocation = nullptr;
    Buffer copy = {};
  };

  struct Placeholder {
    WeakStorage storage;
    StorageId of = nullptr;
    int64_t bytes = 0;
  };

  [[noreturn]] void refuse() const {
    ++out_of_memory_count;
    fail("one step on example= needs more than the ", format_bytes(ceiling_.limit),
         subject_.gives_up ? " that the budget leaves" : " that this machine has free",
         ", even with no activation kept; use a smaller micro-batch");
  }

  /// `uncounted` grows as the pass pages in code.
  void follow_limits(int64_t uncounted) {
    if (subject_.gives_up)
      ceiling_.limit = std::min(headroom_, subject_.limits.process - uncounted);
  }

  /// Puts the workspace under this run's meter for as long as the result lasts.
  std::shared_ptr<void> begin_tiling() {
    if (!workspace_) return nullptr;
    workspace_->bounds =
        subject_.limits.for_tiles([this] { return subject_.limits.free_beside(meter_); });
    if (!subject_.gives_up) workspace_->bounds.most_run = subject_.limits.tensors;
    workspace_->bounds.run_kernel = [this](const std::function<void()>& kernel) {
      meter_.take_peak();
      const int64_t before = meter_.live() - evictable_bytes();
      kernel();
      return meter_.peak() - evictable_bytes() - before;
    };
    workspace_->set_measuring(true);
    workspace_->progress.begin("measuring the example");
    return {nullptr, [this](void*) {
              tiles::Tiler::leave_pass();
              workspace_->set_measuring(false);
              workspace_->bounds = {};
              profile_.divided = workspace_->divided_operators.exchange(0);
              workspace_->undivided_operators = 0;
            }};
  }

  /// Of the tensors that are neither placeholders nor pages that could be evicted.
  int64_t live_bytes() const { return meter_.live() - placeholder_bytes_ - evictable_bytes(); }
  int64_t evictable_bytes() const { return workspace_ ? workspace_->cache.evictable_bytes() : 0; }

  /// The same bytes at their peak since the last call. An operator that was divided took whatever
  /// was free, so it is charged for what it needed beyond the workspace.
  int64_t take_peak() {
    const int64_t evictable = std::exchange(evictable_then_, evictable_bytes());
    const int64_t peak = meter_.take_peak() - placeholder_bytes_ - evictable;
    if (!workspace_) return peak;
    const int64_t demand = workspace_->take_demand();
    if (demand == 0) return peak;
    return live_bytes() + std::max<int64_t>(0, demand - workspace_->working_bytes());
  }

  /// What the meter counts for `tensor`'s storage.
  int64_t counted_bytes(const at::Tensor& tensor) const {
    const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
    return tensor.device() == device_ ? meter_.counted_size(bytes) : 0;
  }

  void before_set_data(const at::Tensor& tensor) override { undo_.note_object(tensor); }

  void follow_raw_accesses() override {
    if (!may_have_raw_accesses()) return;
    const Unintercepted plain;
    const std::lock_guard lock(mutex_);
    const std::lock_guard values_lock(values_mutex());
    for (const RawAccess& access : take_raw_accesses()) {
      // Another model's pass may be waiting for its backward pass.
      part_with_value(access);
      undo_.note_access(access);
      if (backward_at_ < 0) tracer_.expose(access.storage);
    }
  }

  /// Gives the peak since the last time to the operator that was running, forward or backward.
  void charge_peak() {
    std::vector<Trace::Operator>& operators = profile_.trace.operators;
    int64_t& most = backward_at_ >= 0   ? operators[backward_at_].backward_peak
                    : operators.empty() ? early_peak_
                                        : operators.back().forward_peak;
    most = std::max(most, take_peak());
    placeholder_bytes_ = 0;
    std::erase_if(placeholders_, [&](const Placeholder& each) {
      placeholder_bytes_ += each.storage.expired() ? 0 : each.bytes;
      return each.storage.expired();
    });
  }

  void move_backward(int op) {
    if (backward_at_ < 0) return;
    backward_at_ = op;
    int64_t& start = profile_.trace.operators[op].backward_start;
    if (start == 0) start = live_bytes();
  }

  void follow_backward() {
    charge_peak();
    const auto node = torch::autograd::get_current_node();
    if (backward_at_ < 0 || !node || node->sequence_nr() == node_) return;
    node_ = node->sequence_nr();
    if (const std::optional<int> maker = tracer_.maker_of(node_)) move_backward(*maker);
  }

  /// Says where the operator that has just run is, if it is large enough to be a pass's peak.
  void name_place(const Call& call, const c10::DimVector& of_arguments) {
    const c10::DimVector shape = tiles::largest_shape(call.results(), of_arguments);
    if (c10::multiply_integers(shape) < kFewestNamedElements || last_parameter_ < 0) return;
    profile_.trace.operators.back().place =
        concat(tiles::module_of(subject_.params.weights().name(last_parameter_)),
               ", with a tensor of shape ", at::IntArrayRef(shape));
  }

  void run_forward(Call& call, const Next& next, Operands& operands) {
    const int first = call.first_weight().index_in(&subject_.params);
    if (first >= 0) last_parameter_ = first;
    encodings_ = encodings_for(call, in_dropout());
    const c10::DimVector largest = tiles::largest_shape(call.arguments());
    tracer_.record(call, operands, first < 0 ? std::vector<int>() : std::vector{first}, [&] {
      const int64_t before = meter_.live();
      const int64_t divided = tiles::divided_operators();
      synchronize(device_);
      const auto start = Clock::now();
      next(call);
      synchronize(device_);
      Trace::Operator& traced = profile_.trace.operators.back();
      traced.seconds = seconds_since(start);
      traced.working_bytes = meter_.peak() - before;
      operands.repeatable = operands.repeatable && tiles::divided_operators() == divided;
      follow_raw_accesses();
    });
    name_place(call, largest);
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      if (operands.is_new(result) && call.info.declares_writes()) watch_new_storage(result);
    });
  }

  void run_primitive(Call& call, const Next& next) override {
    const std::lock_guard lock(mutex_);
    Operands operands(call);
    undo_.before(call, operands);
    follow_backward();
    const bool started =
        !profile_.trace.operators.empty() ||
        (call.first_weight().params == &subject_.params && c10::GradMode::is_enabled());
    if (started && subject_.tiler != nullptr) subject_.tiler->enter_pass(subject_.trigger);
    {
      const Meter::Enforced enforced(device_.is_cpu() ? &ceiling_ : nullptr);
      if (backward_at_ < 0 && started) {
        run_forward(call, next, operands);
      } else {
        next(call);
      }
    }
    undo_.after(call, operands);
    // Nothing stops an accelerator's allocations, so they are judged afterwards.
    if (subject_.gives_up && !device_.is_cpu() && meter_.peak() - evictable_then_ > ceiling_.limit)
      refuse();
    if (subject_.gives_up && subject_.tiler->has_overflowed()) refuse();
    charge_peak();
    if (workspace_) workspace_->progress.tick();
    const int64_t uncounted = meter_.uncounted();
    follow_limits(uncounted);
    const int64_t aside = device_.is_cpu() ? aside_->held().total() : 0;
    profile_.other_bytes =
        std::max(profile_.other_bytes, uncounted - subject_.engine_bytes() - aside);
  }

  void pack(Kept& kept, const at::Tensor& tensor) {
    const std::lock_guard lock(mutex_);
    kept.tensor = as_autograd_keeps(tensor);
    if (!is_activation(tensor)) return;
    // A mask or an index that the program gave may decide a shape; one that an operator made for
    // its own backward does not.
    const bool own_index = tracer_.is_running() && !tracer_.find(tensor);
    tracer_.save(tensor);
    kept.saver = static_cast<int>(profile_.trace.operators.size()) - 1;
    kept.bytes = static_cast<int64_t>(tensor.storage().nbytes());
    const auto encoding =
        tracer_.is_running() && counted_bytes(tensor) > 0 ? encodings_(tensor) : nullptr;
    if (encoding) {
      encodable_.push_back({kept.saver, profile_.trace.operators.back().saves.size() - 1,
                            tensor.numel(), tensor.numel() * encoding->bits / CHAR_BIT});
    }
    const bool any_will_do = tensor.is_floating_point() || tensor.is_complex() || own_index;
    if (!any_will_do || counted_bytes(tensor) == 0) return;
    std::array<c10::IValue, 1> read{tensor};
    const TrustedAccess by_the_tier(read);
    kept.storage = tensor.storage().getWeakStorageImpl();
    kept.tensor = meta_like(tensor);
    // Zeros could trip an assertion in a custom Function or a checkpointed one. On an accelerator
    // that spoils the device for the whole process, so there could be no second try.
    const bool for_torchs_kernel =
        tracer_.is_running() && profile_.trace.operators.back().name.starts_with("aten::");
    if (real_values_ || (!device_.is_cpu() && !for_torchs_kernel))
      put_aside(kept, tensor.storage());
  }

  void put_aside(Kept& kept, const c10::Storage& storage) {
    const Unintercepted plain;
    if (subject_.tier != nullptr) {
      kept.allocation = subject_.tier->reserve(Kind::kBuffers, kept.bytes);
      return kept.allocation->write(0, whole_storage(storage))->wait();
    }
    if (device_.is_cpu()) meter_.stop();
    kept.copy = allocate(*aside_, Kind::kBuffers, kept.bytes, at::kByte, at::kCPU);
    if (device_.is_cpu()) meter_.start();
    kept.copy.tensor.copy_(whole_storage(storage));
  }

  c10::Storage placeholder_for(const Kept& kept) {
    const HiddenFrom inside(Place::kActivations);
    const std::lock_guard lock(mutex_);
    follow_backward();
    // A Function of the user's makes its node before its operators, and saves after them.
    move_backward(kept.saver);
    if (auto real = kept.storage->lock()) return {std::move(real)};
    const StorageId address = storage_id(*kept.storage);
    for (const Placeholder& each : placeholders_) {
      if (each.of == address) return {each.storage.lock()};
    }
    const Meter::Enforced enforced(device_.is_cpu() ? &ceiling_ : nullptr);
    const Unintercepted plain;
    c10::Storage storage = allocate_storage(kept.bytes, device_);
    if (kept.allocation) {
      kept.allocation->read(0, whole_storage(storage))->wait();
    } else if (kept.copy.tensor.defined()) {
      whole_storage(storage).copy_(kept.copy.tensor);
    } else {
      whole_storage(storage).zero_();
      gave_zeros_ = true;
    }
    if (backward_at_ < 0) early_placeholders_.push_back(storage);
    const int64_t bytes = backward_at_ < 0 ? 0 : meter_.counted_size(kept.bytes);
    placeholders_.push_back({storage.getWeakStorageImpl(), address, bytes});
    placeholder_bytes_ += bytes;
    return storage;
  }

  const ProfileSubject& subject_;
  at::Device device_ = subject_.params.device();
  /// Backward gets the real values. Without a tier, `aside_` counts the memory that they wait in.
  bool real_values_;
  bool gave_zeros_ = false;
  std::shared_ptr<Ledger> aside_ = std::make_shared<Ledger>();
  Meter meter_{device_};
  /// What the machine has free.
  int64_t headroom_ = device_.is_cpu() ? available_bytes() * 9 / 10 : INT64_MAX;
  Meter::Ceiling ceiling_;
  std::shared_ptr<tiles::Workspace> workspace_ =
      subject_.tiler != nullptr ? subject_.tiler->workspace() : nullptr;
  int64_t evictable_then_ = 0;
  int last_parameter_ = -1;
  /// Of the operator that is running.
  Encodings encodings_;
  std::vector<EncodableSave> encodable_;
  Undo undo_;
  std::recursive_mutex mutex_;
  PassProfile profile_;
  Tracer tracer_{profile_.trace, std::bind_front(&Profiler::counted_bytes, this)};

  /// The peak before the first traced operator.
  int64_t early_peak_ = 0;

  /// The operator whose backward is running; -1 until the loss's backward pass.
  int backward_at_ = -1;
  uint64_t node_ = UINT64_MAX;
  std::vector<Placeholder> placeholders_;
  /// Always 0 until the loss's backward pass.
  int64_t placeholder_bytes_ = 0;
  /// The placeholders of a backward pass inside forward, which the graph that it builds may keep.
  std::vector<c10::Storage> early_placeholders_;
};

PassProfile profile_once(const ProfileSubject& subject) {
  {
    const int64_t errors = out_of_memory_count;
    const auto profiler = std::make_shared<Profiler>(subject, false);
    try {
      return profiler->take();
    } catch (const std::exception& error) {
      if (!profiler->gave_zeros() || out_of_memory_count != errors ||
          std::string_view(error.what()).starts_with("KeyboardInterrupt"))
        throw;
    }
  }
  if (subject.tier == nullptr) {
    notice(
        "this model's backward pass needs its real activations, so measuring it takes the memory "
        "of keeping them all; offload_dir= would avoid that");
  }
  return std::make_shared<Profiler>(subject, true)->take();
}

}  // namespace

std::optional<PassProfile> profile_dry_run(const ProfileSubject& subject) {
  const int64_t errors = out_of_memory_count;
  try {
    // An accelerator loads each kernel and plans each convolution at its first use.
    if (!subject.params.device().is_cpu()) profile_once(subject);
    return profile_once(subject);
  } catch (const std::exception&) {
    if (!subject.gives_up || out_of_memory_count == errors) throw;
  }
  Meter::release_cached_pages();
  return std::nullopt;
}

}  // namespace aliquot
