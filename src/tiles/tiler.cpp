#include "tiles/tiler.h"

#include "base/process_wide.h"
#include "internals/backward.h"
#include "params/sharded_params.h"

namespace aliquot::tiles {
namespace {

constexpr int64_t kSmallestFollowed = 16 * kKiB;
/// Outside a pass, large operators are divided once they would fill this share of the room, which
/// leaves the rest for the workspace.
constexpr double kFullShare = 0.4;
/// In a pass, the ordinary results that are held may take this share of the room, or this many
/// tiles if that is less. Beyond that, a result of a 64th of a tile is tiled.
constexpr int64_t kHeldDivisor = 3;
constexpr int64_t kMostHeldTiles = 16;
constexpr int64_t kSmallestTiledDivisor = 64;

/// Never freed, as operators still run after a thread's objects have been destroyed at exit.
thread_local std::weak_ptr<Tiler>* tiler_in_pass = nullptr;

struct Tilers final : ProcessState {
  void in_forked_child() override {
    all.clear();
    in_backward.reset();
    tiler_in_pass = nullptr;
    forked = true;
  }

  std::atomic<bool> forked = false;
  std::vector<std::weak_ptr<Tiler>> all;
  /// Of the latest pass that has not ended. An accelerator's backward has a thread of its own.
  std::weak_ptr<Tiler> in_backward;
};

std::vector<std::shared_ptr<Tiler>> living_tilers() {
  auto& tilers = process_wide<Tilers>();
  const std::lock_guard lock(tilers.mutex);
  std::vector<std::shared_ptr<Tiler>> living;
  std::erase_if(tilers.all, [&](const std::weak_ptr<Tiler>& weak) {
    if (std::shared_ptr<Tiler> tiler = weak.lock()) living.push_back(std::move(tiler));
    return weak.expired();
  });
  return living;
}

std::shared_ptr<Tiler> tiler_of_pass() {
  if (auto own = tiler_in_pass != nullptr ? tiler_in_pass->lock() : nullptr) return own;
  if (!in_backward()) return nullptr;
  auto& tilers = process_wide<Tilers>();
  const std::lock_guard lock(tilers.mutex);
  return tilers.in_backward.lock();
}

}  // namespace

std::shared_ptr<Tiler> Tiler::create(const ShardedParams& params,
                                     std::shared_ptr<Workspace> workspace) {
  // Tiled tensors may outlive their model.
  [[maybe_unused]] static const auto* const kInstalled = new InstalledLayer(tile_layer());
  auto tiler = std::make_shared<Tiler>(params, std::move(workspace));
  auto& tilers = process_wide<Tilers>();
  const std::lock_guard lock(tilers.mutex);
  tilers.forked = false;
  tilers.all.insert(tilers.all.begin(), tiler);
  return tiler;
}

bool Tiler::is_in_forked_child() {
  return process_wide<Tilers>().forked;
}

void Tiler::enter_pass(Trigger trigger) {
  trigger_ = trigger;
  if (tiler_in_pass == nullptr) tiler_in_pass = new std::weak_ptr<Tiler>();
  if (tiler_in_pass->lock().get() == this) return;
  auto& tilers = process_wide<Tilers>();
  const std::lock_guard lock(tilers.mutex);
  tilers.in_backward = *tiler_in_pass = weak_from_this();
}

void Tiler::leave_pass() {
  const auto own = tiler_in_pass != nullptr ? std::exchange(*tiler_in_pass, {}).lock() : nullptr;
  if (!own) return;
  auto& tilers = process_wide<Tilers>();
  const std::lock_guard lock(tilers.mutex);
  if (tilers.in_backward.lock() == own) tilers.in_backward.reset();
}

std::pair<std::shared_ptr<Tiler>, bool> Tiler::of(const Call& call) {
  if (std::shared_ptr<Tiler> tiler = tiler_of_pass()) return {std::move(tiler), true};
  if (std::shared_ptr<Tiler> tiler = tiler_at_work(call)) {
    const std::lock_guard lock(tiler->mutex_);
    tiler->forget_freed();
    if (tiler->followed_.empty()) tiler->workspace_->progress.begin("this evaluation");
    const std::optional<WeightUse> use = call.info.cost >= CostRule::kEmbedding
                                             ? tiler->copies_.use_by(call, tiler->params_)
                                             : std::nullopt;
    if (use && tiler->multiplied_.contains(use->parameter)) tiler->begin_forward();
    if (use) tiler->multiplied_.insert(use->parameter);
    return {tiler, false};
  }
  for (const std::shared_ptr<Tiler>& tiler : living_tilers()) {
    const std::lock_guard lock(tiler->mutex_);
    if (tiler->followed_.empty()) continue;
    for (const Operand& operand : call.operands()) {
      if (tiler->followed_.contains(operand.tensor)) return {tiler, false};
    }
  }
  return {};
}

std::pair<std::shared_ptr<Tiler>, WeightUse> Tiler::with_weight_in(const Call& call) {
  for (const std::shared_ptr<Tiler>& tiler : living_tilers()) {
    const std::lock_guard lock(tiler->mutex_);
    const ShardedParams* params = tiler->params_;
    if (params == nullptr) continue;
    if (const std::optional<WeightUse> use = tiler->copies_.use_by(call, params))
      return {tiler, *use};
  }
  return {};
}

std::shared_ptr<Tiler> Tiler::with_tiled_results() {
  for (const std::shared_ptr<Tiler>& tiler : living_tilers()) {
    if (tiler->evaluates_shared) return tiler;
    if (tiler->workspace_->context) continue;
    const std::lock_guard lock(tiler->mutex_);
    for (const auto& [storage, followed] : tiler->followed_) {
      if (followed.tiled && !storage.expired()) return tiler;
    }
  }
  return nullptr;
}

std::shared_ptr<Workspace> Tiler::workspace_of(const ShardedParams& params) {
  for (const std::shared_ptr<Tiler>& tiler : living_tilers()) {
    if (tiler->params_ == &params) return tiler->workspace_;
  }
  return nullptr;
}

bool Tiler::is_model_gathered() const {
  const ShardedParams* params = params_;
  return params != nullptr && const_cast<ShardedParams*>(params)->weights().edits().is_open();
}

bool Tiler::divides(Demand demand, bool in_pass) {
  const std::lock_guard lock(mutex_);
  const int64_t bytes = demand.result + demand.scratch;
  // Ranks that share a sample must decide alike, and so by shapes alone.
  if (workspace_->context)
    return demand.result > workspace_->tile_bytes ||
           (!workspace_->stores_products && bytes > workspace_->working_bytes());
  const bool measuring = in_pass && trigger_ == Trigger::kMeasure;
  if (measuring && demand.result > workspace_->tile_bytes &&
      demand.result > workspace_->bounds.free_bytes())
    overflowed_ = true;
  if (measuring && !overflowed_) {
    largest_measured_ = std::max(largest_measured_, bytes);
    if (bytes > smallest_tiled() && !in_backward())
      fullest_measured_ = std::max(fullest_measured_, followed_bytes() + bytes);
    return false;
  }
  if (demand.result > smallest_tiled() && largest_whole(in_pass) < workspace_->tile_bytes)
    return true;
  if (demand.result <= workspace_->tile_bytes && bytes <= workspace_->working_bytes()) return false;
  if (!ceiling || (in_pass && trigger_ != Trigger::kLastResort)) return true;
  if (in_pass) return bytes > largest_measured_ && bytes > reachable_bytes();
  return std::ranges::any_of(followed_, [](const auto& entry) { return entry.second.tiled; }) ||
         followed_bytes() + bytes > evaluation_limit();
}

int64_t Tiler::smallest_tiled() const {
  const int64_t tile_bytes = workspace_->tile_bytes;
  return std::min(tile_bytes, std::max(tile_bytes / kSmallestTiledDivisor, kSmallestFollowed));
}

int64_t Tiler::evaluation_limit() const {
  return std::max(fullest_measured_,
                  static_cast<int64_t>(kFullShare * static_cast<double>(nominal_room)));
}

// A pass stays crowded until half has been let go. If temporaries could tip it back and forth,
// tiled results would be made of ordinary ones, and would have to keep copies of them.
bool Tiler::is_pass_crowded() {
  const int64_t most =
      std::min(nominal_room / kHeldDivisor, kMostHeldTiles * workspace_->tile_bytes);
  crowded_ = held_.bytes() > (crowded_ ? most / 2 : most) &&
             (trigger_ == Trigger::kLarge || held_.any_tiled());
  return crowded_;
}

int64_t Tiler::largest_whole(bool in_pass) {
  const std::lock_guard lock(mutex_);
  const int64_t tile_bytes = workspace_->tile_bytes;
  if (!workspace_->bounds.free_bytes || workspace_->context) return tile_bytes;
  // An evaluation's pages could not be computed again, so with no tier they would save nothing.
  const bool crowded = in_pass ? is_pass_crowded()
                               : workspace_->cache.has_tier() && held_.bytes() > evaluation_limit();
  return crowded ? smallest_tiled() : tile_bytes;
}

void Tiler::follow(const Call& call, const at::Tensor& result, bool in_pass) {
  if (!result.has_storage() || find_tag(result)) return;
  const auto bytes = static_cast<int64_t>(result.storage().nbytes());
  const bool tiled = is_tiled(result);
  if (bytes < std::min(kSmallestFollowed, workspace_->tile_bytes / 16)) return;
  const std::lock_guard lock(mutex_);
  if (!call.info.is_mutable && bytes > smallest_tiled() && result.device() == workspace_->device)
    held_.add(result, tiled, in_pass && !tiled);
  if (in_pass && trigger_ != Trigger::kMeasure) return;
  followed_.add(result.storage(), {tiled ? 0 : bytes, tiled});
  if (followed_.size() >= next_sweep_) forget_freed();
}

void Tiler::follow_alias(const at::Tensor& alias) {
  const std::lock_guard lock(mutex_);
  held_.add_alias(alias);
}

void Tiler::follow_copy(const at::Tensor& result, const WeightUse& use) {
  if (!is_plain(result) || result.device() != workspace_->device || find_tag(result)) return;
  const std::lock_guard lock(mutex_);
  copies_.add(result, use);
}

void Tiler::begin_forward() {
  const std::lock_guard lock(mutex_);
  held_.clear();
  multiplied_.clear();
  crowded_ = false;
}

void Tiler::forget_measurements() {
  const std::lock_guard lock(mutex_);
  largest_measured_ = fullest_measured_ = 0;
  overflowed_ = false;
  begin_forward();
}

void Tiler::forget_freed() {
  std::erase_if(followed_, [](const auto& entry) { return entry.first.expired(); });
  next_sweep_ = 2 * followed_.size() + 64;
}

int64_t Tiler::followed_bytes() {
  const std::lock_guard lock(mutex_);
  forget_freed();
  int64_t bytes = 0;
  for (const auto& [storage, followed] : followed_) bytes += followed.bytes;
  return bytes;
}

}  // namespace aliquot::tiles
