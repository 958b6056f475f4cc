#include "dispatch/timeline_layer.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "base/process_wide.h"
#include "internals/backward.h"
#include "internals/nodes.h"

namespace aliquot {
namespace {

class OperatorTimer {
 public:
  OperatorTimer(const ShardedParams& params, std::vector<std::vector<std::string>> names,
                std::shared_ptr<Recorder> recorder)
      : params_(&params), names_(std::move(names)), recorder_(std::move(recorder)) {}

  void before(const Call& call) {
    const std::lock_guard lock(mutex_);
    begin_ = recorder_->now();
    const bool was_backward = std::exchange(backward_, in_backward());
    if (backward_) {
      const auto node = torch::autograd::get_current_node();
      if (!node || node->sequence_nr() == UINT64_MAX) return;
      const auto next = first_nodes_.upper_bound(node->sequence_nr());
      const bool known = next != first_nodes_.begin() && node->sequence_nr() < next_node_;
      if (known) module_ = std::prev(next)->second;
      return;
    }
    if (was_backward) module_.clear();
    const auto [params, parameter] = call.first_weight();
    if (params != params_) return;
    module_ = layer_named(names_[parameter], call.name().starts_with("aten::embedding"));
    if (first_nodes_.empty() || first_nodes_.rbegin()->second != module_)
      first_nodes_[at::sequence_number::peek()] = module_;
    if (first_nodes_.size() > Recorder::kMostEvents) first_nodes_.erase(first_nodes_.begin());
  }

  void after() {
    const std::lock_guard lock(mutex_);
    if (!backward_) next_node_ = at::sequence_number::peek();
    recorder_->add_operator(begin_, module_, backward_);
  }

 private:
  const ShardedParams* params_;
  std::vector<std::vector<std::string>> names_;
  std::shared_ptr<Recorder> recorder_;
  std::mutex mutex_;
  /// Autograd numbers its nodes as it makes them.
  std::map<uint64_t, std::string> first_nodes_;
  uint64_t next_node_ = 0;
  std::string module_;
  bool backward_ = false;
  double begin_ = 0;
};

struct TimelineLayer final : Layer, ProcessState {
  TimelineLayer() : Layer(Place::kTimeline) {}

  void run(Call& call, const Next& next) override {
    std::unique_lock lock(mutex);
    const std::shared_ptr<OperatorTimer> own = forked ? nullptr : timer;
    lock.unlock();
    if (!own || !call.info.reads_data()) return next(call);
    own->before(call);
    const auto after = c10::make_scope_exit([&] { own->after(); });
    next.opaque(call);
  }

  /// A DataLoader's worker may find the timer's locks held for good.
  void in_forked_child() override { forked = true; }

  void set(std::shared_ptr<OperatorTimer> given) {
    const std::lock_guard lock(mutex);
    timer.swap(given);
    forked = false;
  }

  std::shared_ptr<OperatorTimer> timer;
  bool forked = false;
};

}  // namespace

std::shared_ptr<void> time_operators(const ShardedParams& params,
                                     std::vector<std::vector<std::string>> names,
                                     std::shared_ptr<Recorder> recorder) {
  auto& layer = process_wide<TimelineLayer>();
  layer.set(std::make_shared<OperatorTimer>(params, std::move(names), std::move(recorder)));
  return {&layer, [installed = std::make_shared<InstalledLayer>(layer)](TimelineLayer* own) {
            own->set(nullptr);
          }};
}

}  // namespace aliquot
