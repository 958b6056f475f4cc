#include "activations/probe.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "activations/keeper.h"
#include "base/error.h"
#include "graph/binding.h"
#include "graph/intercept.h"
#include "graph/nodes.h"
#include "memory/buffer.h"
#include "memory/resident.h"
#include "memory/streams.h"

namespace aliquot {

/// What the probe keeps of a saved tensor: the tensor, or else an outline and where it was.
struct Probe::Kept {
  at::Tensor tensor;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage = std::nullopt;
  int64_t bytes = 0;
  int saver = 0;
  /// The real numbers, if the probe is truthful: in one of these.
  std::unique_ptr<Room> room = nullptr;
  Buffer copy = {};
};

namespace {

class ProbeHooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit ProbeHooks(std::weak_ptr<Probe> probe) : probe_(std::move(probe)) {}

  void call_pack_hook(const at::Tensor& tensor) override { probe_.lock()->pack(kept_, tensor); }

  at::Tensor call_unpack_hook() override {
    if (!kept_.storage) return kept_.tensor;
    const std::shared_ptr<Probe> probe = probe_.lock();
    if (!probe) fail("backward has reached a tensor that the model kept from example=; detach it");
    return on_storage(kept_.tensor, probe->stand_in(kept_));
  }

 private:
  std::weak_ptr<Probe> probe_;
  Probe::Kept kept_;
};

/// For as long as the result lasts.
std::shared_ptr<void> without_post_accumulate_hooks(const at::Tensor& leaf) {
  auto& hooks = torch::autograd::impl::post_acc_grad_hooks(leaf);
  if (!hooks) return nullptr;
  return {nullptr, [leaf, &hooks, users = hooks.release()](void*) { hooks.reset(users); }};
}

/// No leaf gets a gradient from it.
void rehearse_backward(const at::Tensor& loss, const Weights& weights) {
  std::vector<std::shared_ptr<void>> hooks;
  hooks.reserve(weights.count());
  for (int i = 0; i < weights.count(); ++i)
    hooks.push_back(without_post_accumulate_hooks(weights.tensor(i)));
  for (Node* node : reachable_from(torch::autograd::impl::gradient_edge(loss).function.get())) {
    if (!is_accumulator(node)) continue;
    hooks.push_back(without_post_accumulate_hooks(
        static_cast<torch::autograd::AccumulateGrad*>(node)->variable));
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

}  // namespace

Probe::Probe(const Subject& subject, bool truthful)
    : subject_(subject),
      device_(subject.binding.shards().store().device()),
      truthful_(truthful),
      meter_(device_) {
  const int64_t room = available_bytes() * 9 / 10;
  ceiling_ = {room, [](int64_t) {},
              [room] {
                fail("one step on example= needs more than the ", format_bytes(room),
                     " that this machine has free, even with no activation kept; use a smaller "
                     "micro-batch");
              }};
}

Probe::Findings Probe::measure(const Subject& subject) {
  {
    const std::shared_ptr<Probe> probe(new Probe(subject, false));
    try {
      return probe->take();
    } catch (const std::exception& error) {
      if (!probe->gave_zeros_ || std::string_view(error.what()).starts_with("KeyboardInterrupt"))
        throw;
    }
  }
  if (subject.tier == nullptr) {
    notice(
        "this model's backward pass needs its real activations, so measuring it takes the memory "
        "of keeping them all; offload_dir= would avoid that");
  }
  return std::shared_ptr<Probe>(new Probe(subject, true))->take();
}

Probe::Findings Probe::take() {
  Trace& trace = findings_.trace;
  Meter::release_spare_pages();
  {
    const auto watching = watch_with(*this, device_);
    const Gradients::Rehearsal rehearsal;
    const c10::AutoGradMode with_gradients(true);
    meter_.start();
    meter_.take_peak();
    const auto start = Clock::now();
    const at::Tensor loss = subject_.loss();
    settle();
    notice_frees();
    if (loss.requires_grad() && !trace.operators.empty()) {
      backward_at_ = static_cast<int>(trace.operators.size()) - 1;
      rehearse_backward(loss, subject_.binding.weights());
      settle();
    }
    trace.seconds = Seconds(Clock::now() - start).count();
  }
  meter_.stop();
  Meter::release_spare_pages();

  if (trace.operators.empty()) trace.operators.push_back({"the forward pass"});
  trace.operators.front().forward_peak =
      std::max(trace.operators.front().forward_peak, early_peak_);
  for (Trace::Operator& op : trace.operators) {
    for (int& value : op.saves) {
      while (successors_[value] >= 0) value = successors_[value];
    }
  }
  return std::move(findings_);
}

SavedHooks Probe::hooks() {
  if (findings_.trace.operators.empty()) return nullptr;
  return std::make_unique<ProbeHooks>(weak_from_this());
}

int Probe::new_value(const at::Tensor& tensor) {
  std::vector<Trace::Value>& values = findings_.trace.values;
  const int value = static_cast<int>(values.size());
  const bool counted = tensor.device() == device_;
  values.push_back(
      {counted ? meter_.counted_size(static_cast<int64_t>(tensor.storage().nbytes())) : 0});
  successors_.push_back(-1);
  live_.insert_or_assign(address_of(tensor), Known{tensor.storage().getWeakStorageImpl(), value});
  return value;
}

int Probe::number_of(const at::Tensor& tensor) {
  const auto found = live_.find(address_of(tensor));
  return found == live_.end() ? new_value(tensor) : found->second.value;
}

void Probe::notice_frees() {
  Trace& trace = findings_.trace;
  std::erase_if(live_, [&](const auto& entry) {
    if (!entry.second.storage.expired()) return false;
    trace.values[entry.second.value].freed = static_cast<int>(trace.operators.size());
    return true;
  });
}

void Probe::settle() {
  std::vector<Trace::Operator>& operators = findings_.trace.operators;
  const int64_t peak = meter_.take_peak();
  if (backward_at_ >= 0) {
    int64_t& most = operators[backward_at_].backward_peak;
    most = std::max(most, peak - stand_in_bytes_);
  } else {
    int64_t& most = operators.empty() ? early_peak_ : operators.back().forward_peak;
    most = std::max(most, peak);
  }
  stand_in_bytes_ = 0;
  std::erase_if(stand_ins_, [&](const StandIn& each) {
    stand_in_bytes_ += each.storage.expired() ? 0 : each.bytes;
    return each.storage.expired();
  });
}

void Probe::move_backward(int op) {
  if (backward_at_ < 0) return;
  backward_at_ = op;
  int64_t& start = findings_.trace.operators[op].backward_start;
  if (start == 0) start = meter_.live() - stand_in_bytes_;
}

void Probe::follow_backward() {
  settle();
  const auto node = torch::autograd::get_current_node();
  if (backward_at_ < 0 || !node || node->sequence_nr() == node_) return;
  node_ = node->sequence_nr();
  // None, for an accumulator or a node that a reentrant checkpoint has made since.
  const auto maker = std::upper_bound(next_nodes_.begin(), next_nodes_.end(), node_);
  if (maker != next_nodes_.end()) move_backward(static_cast<int>(maker - next_nodes_.begin()));
}

void Probe::run_forward(const OperatorCall& call, const Operands& operands) {
  Trace& trace = findings_.trace;
  notice_frees();
  const int index = static_cast<int>(trace.operators.size());
  trace.operators.push_back(
      {call.op.operator_name().name, call.binding == &subject_.binding ? call.parameter : -1});
  bool of_the_model = operands.of_the_model;
  for (const auto& [tensor, use] : operands.tensors) {
    if (use == Operands::Use::kOverwritten || find_tag(tensor)) continue;
    trace.operators[index].reads.push_back(number_of(tensor));
    of_the_model = of_the_model || trace.values[number_of(tensor)].droppable;
  }
  const bool repeatable = operands.repeatable && of_the_model;

  const int64_t before = meter_.live();
  waiting_.emplace();
  const auto not_running = c10::make_scope_exit([&] { waiting_.reset(); });
  synchronize(device_);
  const auto start = Clock::now();
  call.run();
  synchronize(device_);
  Trace::Operator& traced = trace.operators[index];
  traced.seconds = Seconds(Clock::now() - start).count();
  traced.working_bytes = meter_.peak() - before;
  next_nodes_.resize(index + 1, at::sequence_number::peek());

  for (const auto& [tensor, use] : operands.tensors) {
    if (use == Operands::Use::kRead || find_tag(tensor)) continue;
    const int old = number_of(tensor);
    const int value = new_value(tensor);
    successors_[old] = value;
    trace.values[old].freed = index;
    trace.values[value].droppable = repeatable && use != Operands::Use::kStatistic;
    if (use == Operands::Use::kUpdated) trace.values[value].previous = old;
    traced.makes.push_back(value);
  }
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!operands.is_new(result)) return;
    traced.result_bytes += static_cast<int64_t>(result.storage().nbytes());
    traced.makes.push_back(number_of(result));
    trace.values[traced.makes.back()].droppable = repeatable && operands.is_worth_dropping(result);
  });
  for (const at::Tensor& saved : *waiting_) traced.saves.push_back(number_of(saved));
}

void Probe::run(const OperatorCall& call) {
  const std::lock_guard lock(mutex_);
  const Operands operands(call);
  undo_.before(call, operands);
  follow_backward();
  const bool started = !findings_.trace.operators.empty() ||
                       (call.binding == &subject_.binding && c10::GradMode::is_enabled());
  {
    const Meter::Enforced enforced(device_.is_cpu() ? &ceiling_ : nullptr);
    if (backward_at_ < 0 && started) {
      run_forward(call, operands);
    } else {
      call.run();
    }
  }
  undo_.after(call, operands);
  settle();
  findings_.other_bytes = std::max(
      findings_.other_bytes, meter_.uncounted() - subject_.engine_bytes() - aside_->held().total());
}

void Probe::pack(Kept& kept, const at::Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  kept.tensor = as_autograd_keeps(tensor);
  if (!is_activation(tensor)) return;
  if (waiting_) {
    waiting_->push_back(kept.tensor);
  } else {
    findings_.trace.operators.back().saves.push_back(number_of(tensor));
  }
  kept.saver = static_cast<int>(findings_.trace.operators.size()) - 1;
  kept.bytes = static_cast<int64_t>(tensor.storage().nbytes());
  // A mask or an index that the program gave may decide a shape; one that an operator made for its
  // own backward does not.
  const bool own_index = waiting_ && !live_.contains(address_of(tensor));
  const bool any_will_do = tensor.is_floating_point() || tensor.is_complex() || own_index;
  if (!any_will_do || tensor.device() != device_ || meter_.counted_size(kept.bytes) == 0) return;
  kept.storage = tensor.storage().getWeakStorageImpl();
  kept.tensor = outline_of(tensor);
  if (truthful_) put_aside(kept, tensor.storage());
}

void Probe::put_aside(Kept& kept, const c10::Storage& storage) {
  const Unintercepted plain;
  if (subject_.tier != nullptr) {
    kept.room = subject_.tier->reserve(Kind::kActivations, kept.bytes);
    return kept.room->write(0, whole_storage(storage))->wait();
  }
  meter_.stop();
  kept.copy = allocate(*aside_, Kind::kBuffers, kept.bytes, at::kByte, at::kCPU);
  meter_.start();
  kept.copy.tensor.copy_(whole_storage(storage));
}

c10::Storage Probe::stand_in(const Kept& kept) {
  const InsideOperator inside;
  const std::lock_guard lock(mutex_);
  follow_backward();
  // A Function of the user's makes its node before its operators, and saves after them.
  move_backward(kept.saver);
  if (auto real = kept.storage->lock()) return {std::move(real)};
  const StorageAddress address = kept.storage->_unsafe_get_target();
  for (const StandIn& each : stand_ins_) {
    if (each.of == address) return {each.storage.lock()};
  }
  const Meter::Enforced enforced(device_.is_cpu() ? &ceiling_ : nullptr);
  const Unintercepted plain;
  c10::Storage storage = allocate_storage(kept.bytes, device_);
  if (kept.room) {
    kept.room->read(0, whole_storage(storage))->wait();
  } else if (truthful_) {
    whole_storage(storage).copy_(kept.copy.tensor);
  } else {
    whole_storage(storage).zero_();
    gave_zeros_ = true;
  }
  if (backward_at_ < 0) early_stand_ins_.push_back(storage);
  const int64_t bytes = backward_at_ < 0 ? 0 : meter_.counted_size(kept.bytes);
  stand_ins_.push_back({storage.getWeakStorageImpl(), address, bytes});
  stand_in_bytes_ += bytes;
  return storage;
}

}  // namespace aliquot
