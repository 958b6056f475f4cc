#pragma once

#include <mutex>
#include <unordered_map>

#include "params/in_backward_guard.h"
#include "params/placeholder_gradients.h"
#include "params/step_faults.h"
#include "shard/gradient_queue.h"

namespace torch::autograd {
struct Node;
}

namespace aliquot {

/// Takes each gradient from autograd as soon as it is accumulated, queues it for the reduction, and
/// leaves a placeholder in `parameter.grad`. Thread-safe, as autograd has a thread for each device.
class Gradients {
 public:
  /// If not `wanted`, there is no optimizer, and gradients are dropped as they come.
  Gradients(Shards& shards, Weights& weights, bool wanted);

  /// Hooks all parameters, frozen ones too, so that they may thaw.
  void attach(const std::weak_ptr<ShardedParams>& owner);
  /// `parameter.data` is about to have these sizes. While they are not its own, its gradient is
  /// left to autograd, as the hooked node would refuse it.
  void before_set_data(int parameter, at::IntArrayRef sizes);
  /// The hooks do nothing from now on, and the placeholders are taken away.
  void detach();
  bool owns(const torch::autograd::Node* accumulator) const { return nodes_.contains(accumulator); }

  /// The parameter of one of its accumulator nodes if no hook would see that gradient, or else -1.
  int unwatched(torch::autograd::Node* accumulator) const;
  /// Inside a backward pass, takes the gradient of an `unwatched` parameter in place of its node.
  void add(int parameter, const at::Tensor& gradient);
  /// Like `add`, for some `elements` of a contiguous parameter of experts.
  void add_slice(int parameter, Range elements, const at::Tensor& gradient);
  /// Like `add`, but lets `adder` write into the sum. False, with nothing done, unless that is at
  /// hand; see GradientQueue::add_in_place.
  bool add_in_place(int parameter, const GradientQueue::Adder& adder);

  void set_in_backward_guard(std::unique_ptr<InBackwardGuard> guard) {
    in_backward_ = std::move(guard);
  }

  /// `hook` runs in backward once a gradient is queued, and may make collective calls.
  void after_each_gradient(std::function<void(int parameter)> hook) {
    on_queued_ = std::move(hook);
  }

  /// The factor that the shards' gradients carry.
  double loss_scale() const { return loss_scale_; }
  void set_loss_scale(double scale);

  bool any_taken() const { return any_taken_; }
  void forget_taken() { any_taken_ = false; }
  /// Grows whenever this rank adds to a gradient or clears one.
  int64_t changes() const { return changes_; }

  /// The backward passes that have made gradients on this rank since the last step.
  int64_t passes() const { return passes_; }
  /// See GradientQueue::forget_passes.
  void forget_passes() { queue_.forget_passes(); }
  /// The next backward pass throws `why`, unless a step or a clearing comes first.
  void refuse_more_passes(std::string why) { why_no_more_passes_ = std::move(why); }

  /// Collective. The gradients are reduced over all ranks that step together, replicas included.
  void mark_reduced();
  /// Whether this rank has changed no gradient since then.
  bool are_reduced() const { return changes_ == reduced_at_; }
  /// Whether the shard group still has the gradient as it was then. No round may be on its way.
  bool is_reduced(int parameter) const {
    return slots_[parameter].reduced && !shards_.reducer().is_unfinished(parameter);
  }
  /// Whether autograd made some of the gradient with `create_graph`.
  bool has_graph(int parameter) const { return slots_[parameter].has_graph; }
  /// Grows at each `mark_reduced`.
  int64_t reductions() const { return reductions_; }
  /// Gives a parameter a placeholder, as another pipeline stage has its gradient.
  void show(int parameter);
  /// The program has edited the reduced gradient, so this rank's own sum is no part of it any more.
  void forget_kept(int parameter);
  /// Whether `tensor` is a view of the parameter's present placeholder.
  bool is_current(int parameter, const at::Tensor& tensor) const {
    return placeholders_.is_placeholder(parameter, tensor);
  }

  /// After a flush: whether this rank has added to the gradient since it was stepped or cleared.
  bool is_unstepped(int parameter) const { return slots_[parameter].unstepped; }
  void mark_stepped(int parameter) { slots_[parameter].unstepped = false; }
  /// Adds a checkpoint's gradient, whole and unscaled, as this rank's contribution.
  void resume(int parameter, const at::Tensor& gradient);

  /// At the start of a backward pass from `loss`.
  void note_loss(const at::Tensor& loss);
  const StepFaults& faults() const { return faults_; }
  /// A step has been taken or skipped.
  void end_step();
  /// The program has called the optimizer's `zero_grad()`.
  void note_zero_grad() { faults_.note_zero_grad(); }
  /// Drops all of this rank's gradients.
  void clear_all();

  /// `parameter.grad.zero_()`.
  void zero(int parameter, const at::Tensor& placeholder);
  /// What to tell code that cannot be given a placeholder's values.
  std::string refusal(int parameter) const { return placeholders_.refusal(parameter); }

  /// Tells the other ranks of the gradients that were set to None. Does not wait.
  void announce_clears();
  /// Starts reducing the gradients taken so far, whatever has become of their placeholders.
  void send_taken();
  /// Takes gradients that were assigned by hand, announces clears, and starts reducing everything.
  void flush();
  /// Collective, straight after a sync point that followed a flush. The sum over ranks is then
  /// complete, and on all ranks exactly the parameters that have a gradient have a placeholder.
  void finish(const std::string& call);

  /// After a flush; see GradientQueue::local_sums.
  std::vector<Contribution> local_sums() const { return queue_.local_sums(); }

  /// Collective, after `finish`. Forgets one gradient on all ranks.
  void drop(int parameter);

 private:
  struct Slot {
    /// The accumulator nodes of the user tensor and, if that is another, of the local tensor.
    std::vector<std::shared_ptr<void>> accumulators;
    /// The version counter of a tensor that the user assigned, and its count when it was taken.
    std::optional<std::pair<c10::VariableVersion, uint32_t>> assigned;
    /// Autograd is accumulating, so the placeholder is away.
    bool accumulating = false;
    bool unstepped = false;
    bool reduced = false;
    bool has_graph = false;
    /// A post-accumulate hook must see the sum of this rank's passes, so that is kept here, whole
    /// and unscaled, until the next flush; `sent` is what that flush found.
    at::Tensor kept;
    at::Tensor sent;
  };

  void hook(int parameter, bool is_user);
  void before_accumulation(int parameter, bool is_user);
  void after_accumulation(int parameter, bool is_user);
  /// Whether the gradient that autograd is accumulating is to be `kept`.
  bool keeps_sum(int parameter) const;
  /// Queues a gradient that autograd has accumulated, or makes it the `kept` sum.
  void take_or_keep(int parameter, const at::Tensor& gradient, double scale);
  void take_kept();
  void note_taken(int parameter);
  void notice_clears();
  void before_clearing(int parameter);
  void take_assigned();
  /// Queues a gradient that carries `scale`. It has the user shape if `is_user`, else the local.
  void take(int parameter, const at::Tensor& given, double scale, bool is_user = true);

  Shards& shards_;
  Weights& weights_;
  const bool wanted_;
  std::weak_ptr<ShardedParams> owner_;
  std::recursive_mutex mutex_;
  GradientQueue queue_;
  PlaceholderGradients placeholders_;
  StepFaults faults_;
  /// Null unless the optimizer runs in backward.
  std::unique_ptr<InBackwardGuard> in_backward_;
  std::function<void(int parameter)> on_queued_;
  std::vector<Slot> slots_;
  /// The parameter of each accumulator node, or -1 where that is non-local.
  std::unordered_map<const torch::autograd::Node*, int> nodes_;
  BackwardEnd backward_end_;
  double loss_scale_ = 1;
  bool any_taken_ = false;
  int64_t changes_ = 0;
  int64_t reduced_at_ = 0;
  int64_t reductions_ = 0;
  int64_t passes_ = 0;
  std::string why_no_more_passes_;
};

}  // namespace aliquot
