#include "activations/pass.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include "activations/encoding.h"
#include "activations/replay.h"
#include "activations/saved.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/raw_access.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/buffer.h"
#include "memory/resident.h"

namespace aliquot {
namespace {

constexpr int kFurthestPrefetch = 64;
constexpr int kOperatorsBetweenChecks = 32;
/// With no plan, copies in flight may take this share of a budget's room for tensors.
constexpr int64_t kInFlightDivisor = 8;

}  // namespace

Pass::Pass(std::shared_ptr<ActivationManager> manager) : manager_(std::move(manager)) {
  if (manager_->follower) manager_->follower->restart();
  if (manager_->tiler) {
    manager_->tiler->begin_forward();
    manager_->tiler->workspace()->progress.begin("this step");
  }
  begin_segment(manager_->unplanned_policy());
}

void Pass::follow_raw_accesses() {
  if (!may_have_raw_accesses()) return;
  const Unintercepted plain;
  const std::lock_guard lock(values_mutex());
  for (const RawAccess& access : take_raw_accesses()) {
    const ValuePtr value = part_with_value(access);
    const std::shared_ptr<Block> block = value ? value->block.lock() : nullptr;
    for (size_t i = 0; block && i < block->saves.size(); ++i) {
      const std::shared_ptr<Saved> saved = block->saves[i].lock();
      if (!saved) continue;
      ActivationManager& manager = *saved->pass->manager_;
      value->hold(access.storage, manager.account.get());
      manager.swapper.add(value);
      break;
    }
  }
}

SavedHooks Pass::hooks() {
  auto saved = std::make_shared<Saved>(Saved{shared_from_this()});
  return saved_hooks([saved](const at::Tensor& tensor) { saved->pass->pack(saved, tensor); },
                     [saved] { return saved->pass->unpack(*saved); });
}

void Pass::begin_segment(ActivationPolicy activation_policy) {
  static int64_t segments = 0;
  segment_ = segments++;
  activation_policy_ = activation_policy;
  born_.clear();
}

void Pass::end_forward() {
  const std::lock_guard lock(values_mutex());
  begin_segment({});
  encode_dropped();
  encodable_.clear();
}

bool Pass::is_time_to_cut() const {
  if (manager_->whole_passes) return born_.size() >= kLongestSegment;
  int64_t dropped = 0;
  int64_t crossing = 0;
  for (const ValuePtr& value : born_) {
    if (!value->known_as.expired()) {
      crossing += value->bytes;
    } else if (!value->block.expired()) {
      dropped += value->bytes;
    }
  }
  return ends_segment(born_.size(), dropped, manager_->account->held().total(), crossing);
}

void Pass::enter(const Call& call) {
  ++manager_->position;
  std::optional<Follower>& follower = manager_->follower;
  const int before = follower ? follower->place() : 0;
  if (follower) follower->advance(call.name(), call.first_weight().index_in(manager_->params));
  if (manager_->follows_plan()) {
    const PassSegment& planned = follower->segment();
    if (std::exchange(planned_begin_, planned.begin) != planned.begin ||
        follower->place() < before || planned.activation_policy != activation_policy_) {
      begin_segment(planned.activation_policy);
    }
  } else if (const ActivationPolicy policy = manager_->unplanned_policy();
             policy != activation_policy_ || (policy.recompute && is_time_to_cut())) {
    begin_segment(policy);
  }
  manager_->swapper.send(manager_->follows_plan() ? follower->forward_headroom(follower->place())
                                                  : unplanned_headroom());
  if (manager_->position % kOperatorsBetweenChecks == 0 && ceiling() != nullptr &&
      (!follower || follower->has_outgrown())) {
    check_process();
  }
  // Until it saves a tensor, the program may only be inspecting or copying a weight.
  const bool trains =
      has_saved_ || (c10::GradMode::is_enabled() && tiles::tiler_at_work(call) != nullptr);
  if (!trains || !manager_->tiler) return tiles::Tiler::leave_pass();
  manager_->tiler->enter_pass(manager_->trigger());
}

int64_t Pass::unplanned_headroom() const {
  return std::min(manager_->swapper.unplanned_headroom(),
                  manager_->limits.tensors / kInFlightDivisor);
}

/// The ceiling does not see small tensors, nor autograd's graph.
void Pass::check_process() const {
  const auto excess = [&] {
    return resident_bytes(at::kCPU) - Meter::other_threads_bytes() - manager_->limits.process;
  };
  if (!manager_->limits.device.is_cpu() || excess() <= 0) return;
  Meter::release_cached_pages();
  trim_heap();
  manager_->ceiling->relieve(excess());
  Meter::release_cached_pages();
  // With no example, there is no telling the pass's small tensors from the program's own data.
  if (manager_->follower && manager_->planned_whole && excess() > 0)
    manager_->ceiling->refuse(excess());
}

/// Records how to recompute the call. Null if none of its results could be dropped.
std::shared_ptr<Step> Pass::plan_step(const Call& call, const Operands& operands) {
  if (!activation_policy_.recompute || !operands.repeatable) return nullptr;
  bool of_the_model = operands.of_the_model;
  std::vector<ValuePtr> values;
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    const ValuePtr& value = values.emplace_back(value_for(tensor));
    of_the_model = of_the_model || value->step;
    if (usage == Usage::kRead || usage == Usage::kStatistic) continue;
    if (!value->block.expired() || find_tag(tensor)) return nullptr;
    if (usage == Usage::kUpdate && !is_dropped_here(*value)) return nullptr;
    if (usage == Usage::kOverwrite) values.back() = nullptr;
  }
  if (!of_the_model) return nullptr;
  for (size_t i = 0; i < values.size(); ++i) {
    if (operands.tensors[i].usage != Usage::kStatistic) continue;
    claim(values[i], operands.tensors[i].tensor, false);
  }
  return record_step(call, operands, values);
}

void Pass::claim(const ValuePtr& value, const at::Tensor& tensor, bool saving) {
  value->read_by_a_step = value->read_by_a_step || !saving;
  const bool dropped = is_dropped_here(*value) && tensor.storage().resizable();
  if (!value->swap && (saving || !dropped)) value->swap = activation_policy_.swap;
  if (!dropped && !value->held && !value->allocation) {
    const bool activation = is_activation(tensor);
    value->hold(tensor.storage(), activation ? manager_->account.get() : nullptr);
    if (activation) manager_->swapper.add(value);
  }
  if (value->read_by_a_step) watch_storage(tensor, value->must_outlast_writes());
}

void Pass::adopt_results(const Call& call, const Operands& operands,
                         const std::shared_ptr<Step>& step) {
  int64_t new_bytes = 0;
  const size_t born_before = born_.size();
  const bool in_place = call.op.schema().returns().size() == 1 &&
                        call.op.schema().returns().front().alias_info() != nullptr;
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    const bool fresh = operands.is_new(result);
    if (fresh) new_bytes += static_cast<int64_t>(result.storage().nbytes());
    if (fresh && manager_->activation_policy.recompute && call.info.declares_writes())
      watch_new_storage(result);
    if (!step) return;
    Step::Result& entry = step->results.emplace_back();
    if (!(in_place || (fresh && operands.is_worth_dropping(result))) || find_value(result) ||
        !is_written_only_by_operators(result.storage())) {
      return;
    }
    const ValuePtr& value = born_.emplace_back(value_for(result));
    value->step = step;
    value->segment = segment_;
    entry = {value, c10::DimVector(result.strides())};
  });
  for (size_t i = 0; born_.size() > born_before && i < step->inputs.size(); ++i) {
    const ValuePtr& input = step->inputs[i].value;
    if (input) claim(input, operands.tensors[i].tensor, false);
  }
  if (manager_->follower) manager_->follower->count_results(new_bytes);
}

void Pass::run(Call& call, const Next& next, bool in_dropout) {
  const Meter::Enforced enforced(ceiling());
  const Operands operands(call);
  std::unique_lock lock(values_mutex());
  encode_dropped();
  enter(call);
  const Encodings encodings = manager_->ceiling ? encodings_for(call, in_dropout) : nullptr;
  std::shared_ptr<Step> step = plan_step(call, operands);
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage != Usage::kRead) part_with_value(tensor);
  }
  lock.unlock();

  waiting_.emplace();
  const auto not_running = c10::make_scope_exit([&] { waiting_.reset(); });
  const int64_t divided = tiles::divided_operators();
  step ? step->call.run_original(call, next, step->number) : next(call);
  if (tiles::divided_operators() != divided) step = nullptr;

  lock.lock();
  follow_raw_accesses();
  adopt_results(call, operands, step);
  for (const std::shared_ptr<Saved>& saved : *waiting_) {
    const c10::Storage storage = saved->tensor.storage();
    if (encodings && manager_->meter.counted_size(static_cast<int64_t>(storage.nbytes())) > 0)
      saved->encoding = encodings(saved->tensor);
    file(saved);
    if (saved->encoding && saved->block->saves.size() == 1)
      encodable_.emplace_back(saved->block, storage);
  }
}

// Not before the program has dropped a tensor, as until then it may be written or saved again.
void Pass::encode_dropped() {
  std::erase_if(encodable_, [&](const auto& entry) {
    const auto& [weak, storage] = entry;
    const std::shared_ptr<Block> block = weak.lock();
    const auto needs_all = [](const std::weak_ptr<Saved>& each) {
      const std::shared_ptr<Saved> saved = each.lock();
      return saved && saved->block && !saved->encoding;
    };
    if (!block || std::ranges::any_of(block->saves, needs_all)) return true;
    const bool held = storage_id(block->value->held) == storage_id(storage);
    if (storage.use_count() > (held ? 2 : 1)) return false;
    encode(*block, storage);
    return true;
  });
}

void Pass::encode(Block& block, const c10::Storage& storage) {
  const Unintercepted plain;
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  stop_watching(storage);
  for (const std::weak_ptr<Saved>& weak : block.saves) {
    const std::shared_ptr<Saved> saved = weak.lock();
    if (!saved || !saved->block) continue;
    const at::Tensor code = saved->encoding->encode(on_storage(saved->tensor, storage));
    const ValuePtr value = value_for(code);
    value->swap = block.value->swap.value_or(false);
    value->block = saved->block = std::make_shared<Block>(Block{value, {saved}});
    value->hold(code.storage(), manager_->account.get());
    manager_->swapper.add(value);
    saved->original = std::exchange(saved->tensor, meta_like(code));
  }
}

void Pass::pack(const std::shared_ptr<Saved>& saved, const at::Tensor& tensor) {
  // Metering starts at the first save, as until then the program may only be inspecting a weight.
  if (!std::exchange(has_saved_, true)) manager_->meter.start();
  saved->stamp = {version_counter(tensor)};
  saved->tensor = as_autograd_keeps(tensor);
  if (!is_activation(tensor)) return;
  // Autograd would keep the program's own object, unless the saving node is the one that made it.
  const Node* maker = grad_fn_unsafe(tensor);
  if (maker == nullptr || maker->sequence_nr() + 1 != at::sequence_number::peek())
    saved->object = WeakTensor(tensor.getIntrusivePtr());
  if (waiting_) return waiting_->push_back(saved);
  const HiddenFrom inside(Place::kActivations);
  const std::lock_guard lock(values_mutex());
  follow_raw_accesses();
  file(saved);
}

/// Replaces the saved tensor with a meta tensor, and a claim on its storage.
void Pass::file(const std::shared_ptr<Saved>& saved) {
  const ValuePtr value = value_for(saved->tensor);
  saved->block = value->block.lock();
  if (!saved->block) value->block = saved->block = std::make_shared<Block>(Block{value});
  // A buffer may be saved by every pass.
  if (std::has_single_bit(saved->block->saves.size()))
    std::erase_if(saved->block->saves, [](const auto& weak) { return weak.expired(); });
  saved->block->saves.push_back(saved);
  claim(value, saved->tensor, true);
  saved->tensor = meta_like(saved->tensor);
  saved->position = manager_->position;
  saved->place = manager_->follower ? manager_->follower->place() : 0;

  if (saves_.size() >= next_sweep_) {
    std::erase_if(saves_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * saves_.size() + kLongestSegment;
  }
  saves_.emplace_back(saved->position, saved);
}

/// Backward goes through the operators in reverse, so what was saved just before is wanted next.
void Pass::prefetch(const Saved& current) {
  Swapper& swapper = manager_->swapper;
  auto at = std::ranges::partition_point(saves_,
                                         [&](auto& save) { return save.first < current.position; });
  for (int seen = 0; at != saves_.begin() && seen < kFurthestPrefetch; ++seen) {
    const std::shared_ptr<Saved> next = (--at)->second.lock();
    if (!next || !next->block) continue;
    for (const ValuePtr& value : swapped_sources(next->block->value)) {
      if (value->held) continue;
      int64_t headroom = swapper.any_prefetched() ? unplanned_headroom() : INT64_MAX;
      if (manager_->follows_plan())
        headroom = manager_->follower->backward_headroom(current.place, next->place);
      const bool may_pass_ceiling = ceiling() != nullptr && value->device.is_cpu() &&
                                    manager_->meter.live() + value->bytes + kMiB > ceiling()->limit;
      if (may_pass_ceiling || !swapper.prefetch(value, headroom)) return;
    }
    // What one replay makes serves many saves.
    if (next->block->value->step) return;
  }
}

at::Tensor Pass::unpack(const Saved& saved) {
  TORCH_CHECK(saved.stamp.is_current(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: [",
              saved.tensor.toString(), " ",
              saved.tensor.is_nested() ? c10::IntArrayRef() : saved.tensor.sizes(),
              "] is at version ", saved.stamp.now(), "; expected version ", saved.stamp.then,
              " instead. torch.autograd.set_detect_anomaly(True) shows where it was used.");
  if (!saved.block) return saved.tensor;
  const HiddenFrom inside(Place::kActivations);
  const Meter::Enforced enforced(ceiling());
  const std::lock_guard lock(values_mutex());
  follow_raw_accesses();
  Swapper& swapper = manager_->swapper;
  const std::optional<Follower>& follower = manager_->follower;
  swapper.send(manager_->follows_plan() ? follower->backward_headroom(saved.place, saved.place)
                                        : unplanned_headroom(),
               saved.position);
  swapper.drop_far(saved.position);

  const ValuePtr value = saved.block->value;
  std::optional<Stopwatch> watch;
  if (value->step) watch.emplace(manager_->recomputing);
  at::Tensor tensor = on_storage(saved.tensor, recall(value, swapper, *manager_->account));
  watch.reset();
  // Kernels put gradients in place of what they saved.
  watch_storage(tensor, value->must_outlast_writes());
  if (saved.original.defined()) {
    const Unintercepted plain;
    const at::AutoDispatchBelowADInplaceOrView no_graph;
    tensor = saved.encoding->decode(tensor, saved.original);
  }
  set_version_counter(tensor, saved.stamp.counter);
  swapper.drop_far(saved.position);
  if (swapper.tier() != nullptr) prefetch(saved);
  return tensor;
}

}  // namespace aliquot
