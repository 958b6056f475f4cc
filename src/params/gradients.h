#pragma once

#include <mutex>
#include <unordered_map>

#include "params/handover.h"
#include "shard/gradient_queue.h"

namespace torch::autograd {
struct Node;
}

namespace aliquot {

/// Takes each gradient from autograd as soon as it is made.
///
/// In its place the user's `parameter.grad` gets a stand-in without data. So `zero_grad()` in any
/// of its forms is noticed, and code that would read the gradient raises where it would have found
/// None and done nothing. Thread-safe, as autograd runs hooks on a thread for each device.
class Gradients {
 public:
  /// If not `wanted`, there is no optimizer, and gradients are dropped as they come.
  Gradients(Shards& shards, Weights& weights, bool wanted);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  ~Gradients();

  /// While one lives, no prepared model takes a gradient from this thread's backward passes.
  class Rehearsal {
   public:
    Rehearsal();
    Rehearsal(const Rehearsal&) = delete;
    Rehearsal& operator=(const Rehearsal&) = delete;
    ~Rehearsal();
  };

  /// Hooks all parameters, frozen ones too, so that they may thaw.
  void attach(const std::weak_ptr<Binding>& owner);
  bool owns(const torch::autograd::Node* accumulator) const { return nodes_.contains(accumulator); }

  /// The parameter of one of its accumulators, if nothing else would see that gradient; or else -1.
  int unwatched(torch::autograd::Node* accumulator) const;
  /// Inside a backward pass, these two stand for the accumulator of such a parameter. The second
  /// gives false, and does nothing, unless the sum is at hand; see GradientQueue::add_in_place.
  void add(int parameter, const at::Tensor& gradient);
  bool add_in_place(int parameter, const GradientQueue::Adder& adder);

  /// Null unless the update is to be made in backward.
  Handover* handover() { return handover_.get(); }
  void set_handover(std::unique_ptr<Handover> handover) { handover_ = std::move(handover); }

  /// The factor that the shards' gradients carry.
  double loss_scale() const { return loss_scale_; }
  void set_loss_scale(double scale);

  bool any_taken() const { return any_taken_; }
  void forget_taken() { any_taken_ = false; }
  /// Grows whenever this rank adds to a gradient or clears one.
  int64_t changes() const { return changes_; }

  /// Whether this rank has added to the gradient since it was last stepped or cleared. It is
  /// current after a flush.
  bool is_unstepped(int parameter) const { return slots_[parameter].unstepped; }
  void mark_stepped(int parameter) { slots_[parameter].unstepped = false; }
  /// Adds a checkpoint's gradient, whole and unscaled, as this rank's contribution.
  void resume(int parameter, const at::Tensor& gradient);

  /// At the start of a backward pass from `loss`.
  void note_loss(const at::Tensor& loss);
  /// Whether all such losses were finite since gradients were last cleared or stepped. It waits for
  /// the device.
  bool losses_were_finite() const;
  /// A step has been taken or skipped.
  void end_step();

  /// What has become of this rank's gradients since the last step, if it has run out of memory.
  struct OutOfMemory {
    bool happened = false;
    /// The program has then called `zero_grad()`, and has made no gradient since.
    bool abandoned = false;
  };
  OutOfMemory out_of_memory() const;
  /// The program has called the optimizer's `zero_grad()`.
  void note_zero_grad();
  /// Drops all of this rank's gradients.
  void clear_all();

  /// `parameter.grad.zero_()`.
  void zero(int parameter, const at::Tensor& stand_in);
  /// What to tell someone who reads the stand-in.
  std::string refusal(int parameter) const;

  /// Tells the other ranks of the gradients that were set to None. Does not wait.
  void announce_clears();
  /// Sends what it has taken, whatever has become of the stand-ins.
  void send_taken();
  /// Both, and also takes gradients that were assigned by hand.
  void flush();
  /// Collective, straight after a meeting that followed a flush. The sum over ranks is then
  /// complete, and on all ranks exactly the parameters that have a gradient have a stand-in.
  void finish(const std::string& call);

  /// After a flush; see GradientQueue::local_sums.
  std::vector<Contribution> local_sums() const { return queue_.local_sums(); }

  /// Collective, after `finish`.
  void drop(int parameter);

 private:
  struct Slot {
    /// The user's object's, and that of the private tensor behind a hollow one.
    std::vector<std::shared_ptr<void>> accumulators;
    /// Set while this rank has a part in the gradient. Each gradient has a new one, so that a
    /// stand-in which was put aside cannot pass for a later gradient's.
    c10::Storage stand_in;
    /// The version counter of a tensor that the user assigned, and its count when it was taken.
    std::optional<std::pair<c10::VariableVersion, uint32_t>> assigned;
    /// Autograd is accumulating, so the stand-in is away.
    bool accumulating = false;
    bool unstepped = false;
    /// A post-accumulate hook must see the sum of this rank's passes, so that is kept here, whole
    /// and unscaled, until the next flush; `sent` is what that flush found.
    at::Tensor kept;
    at::Tensor sent;
  };

  bool is_stand_in(int parameter, const at::Tensor& gradient) const;
  void put_stand_in(int parameter);
  void hook(int parameter, bool shown);
  void before_accumulation(int parameter, bool shown);
  void after_accumulation(int parameter, bool shown);
  /// Whether the gradient that autograd is accumulating is to be `kept`.
  bool keeps_sum(int parameter) const;
  /// Of a gradient that autograd has accumulated.
  void take_or_keep(int parameter, const at::Tensor& gradient, double scale);
  void take_kept();
  void note_taken(int parameter);
  void notice_clears();
  void before_clearing(int parameter);
  void take_assigned();
  /// `shown` says that it has the shape of the user's object.
  void take(int parameter, const at::Tensor& gradient, double scale, bool shown = true);

  Shards& shards_;
  Weights& weights_;
  const bool wanted_;
  std::weak_ptr<Binding> owner_;
  std::recursive_mutex mutex_;
  GradientQueue queue_;
  std::unique_ptr<Handover> handover_;
  std::vector<Slot> slots_;
  /// With the parameter of each, or -1 where that is hollow.
  std::unordered_map<const torch::autograd::Node*, int> nodes_;
  BackwardEnd backward_end_;
  double loss_scale_ = 1;
  bool any_taken_ = false;
  int64_t changes_ = 0;
  /// On the losses' device; undefined if there has been none.
  at::Tensor losses_finite_;
  /// The process's count of such errors: at the last step, and when a gradient was last taken.
  int64_t out_of_memory_at_step_ = 0;
  int64_t out_of_memory_at_take_ = 0;
  bool abandoned_ = false;
};

}  // namespace aliquot
