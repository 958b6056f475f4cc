#pragma once

#include <map>
#include <set>
#include <span>

#include "comm/request.h"
#include "shard/reduce_scatterer.h"

namespace aliquot {

/// What a rank brings to one reduction round; see [Note: negotiation].
struct Contribution {
  /// Parameters whose gradient the rank has dropped, with zero_grad() for example.
  std::vector<int> cleared = {};
  /// Those of `cleared` whose gradient is now zero, and not None.
  std::vector<int> zeroed = {};
  /// The spans, all of one bucket, for which the rank has a gradient.
  std::vector<int> spans = {};
  /// For each span, the sparse dimensions that its gradient had.
  std::vector<int> sparse_dims = {};
  /// Brings its gradients to the scale that the reducer expects.
  double factor = 1;
  /// For the optimizer in backward: no more use of these spans' weights or gradients this step.
  bool last = false;

  auto fields() { return std::tie(cleared, zeroed, spans, sparse_dims, factor, last); }
};

/// The error for a gradient that the job rank `dropper` has cleared, and `keeper` has not.
std::string describe_uneven_clear(const std::string& name, int dropper, int keeper);

/// Accumulates reduce-scattered gradients in their owners' shards, and knows which parameters have
/// one. Every rank sees every round, so all state but the elements is the same on all ranks.
///
/// `reduce` runs on the worker. The other methods are for the training thread, between a sync point
/// and its next contribution: no round can run then.
class Reducer {
 public:
  /// kNone is not kZero: an optimizer leaves a parameter without a gradient alone. A kNative sum
  /// has the parameter's dtype; adding to a 16-bit one gives it low bits, and makes it kWidened.
  enum class State : uint8_t { kNone, kZero, kNative, kWidened };

  /// The gradient of one span.
  struct Sum {
    State state = State::kNone;
    /// The gradient is the stored elements times this, so scaling and clipping touch no memory.
    double factor = 1;
    /// The squared norm of the elements stored on this rank, if it is known.
    std::optional<double> squares = std::nullopt;
    /// `squares` on the device, where taking it later would mean fetching the elements again.
    at::Tensor device_squares = {};
    /// It includes other pipeline ranks' gradients, and the first of those ranks accounts for all.
    bool from_other_stages = false;
    /// The optimizer in backward has applied it, and its elements are gone.
    bool spent = false;
    /// `factor` lacks the one that was given to `scale_later`.
    bool awaits_factor = false;
  };

  /// Whether a gradient was all-reduced over its replicas before the step, and has grown since.
  enum class Early : uint8_t { kNo, kCurrent, kOutdated };

  /// Applies the gradient `values` times `factor` to this rank's piece of a span.
  using Applier = std::function<void(int span, const Values& values, double factor)>;

  explicit Reducer(ShardStore& store);

  /// The lease that is needed to add to a sum that is in `state`.
  static Access access_to_add(State state) {
    if (state < State::kNative) return Access::kWrite;
    return state == State::kWidened ? Access::kUpdate : Access::kWiden;
  }

  /// Runs one round. `own` has a tensor for each span of this rank's contribution; it is empty
  /// where gradients are unsharded, as they are then in the local buffer.
  void reduce(std::span<const Request> requests, const std::vector<at::Tensor>& own,
              ReduceScatterer& scatterer);

  /// Turns on the optimizer in backward: a span for which all ranks bring their `last` gradient in
  /// one round goes to `applier`, and is not stored.
  void apply_in_backward(Applier applier);

  /// Gives a span's stored sum to the applier, which leaves it spent. All ranks must call it.
  void spend(int span) { spend(span, lease_sum(span).values()); }
  /// Frees the gradient buffer of each unit that has no stored sum left.
  void release_spent();

  /// For a group of one that has no round to come; see GradientQueue::add_in_place.
  bool add_in_place(int parameter, const std::function<void(at::Tensor, bool)>& adder);

  /// The gradient is the mean over ranks of what they contribute, over `loss_scale`.
  void set_loss_scale(double loss_scale);

  /// Whether `finish_reduction` would throw.
  bool was_cleared_unevenly() const;
  /// Throws, naming `job_ranks`, if some ranks dropped a gradient that others kept. Otherwise
  /// counts every rank as holding every gradient, and stores the zeros of kZero sums.
  void finish_reduction(const std::vector<int>& job_ranks);

  bool has(int parameter) const;
  /// Whether all of the gradient is in the shards, and no rank has yet to drop it.
  bool is_stored(int parameter) const;
  int sparse_dims(int parameter) const { return claims_[parameter].sparse_dims; }
  const Sum& sum_of(int span) const { return sums_[span]; }
  void scale(double factor);
  /// Whether a round has changed the gradient since the last `finish_reduction`.
  bool is_unfinished(int parameter) const { return claims_[parameter].unfinished; }
  /// Gives the gradient's sums the factor of `scale_later`, which may wait for the device.
  void catch_up(int parameter);

  /// The program multiplies one gradient. All ranks must call it together.
  void scale(int parameter, double factor);
  /// Scales by a clip factor. A spike's quantization error would escape that, and is discarded.
  void clip(double factor);
  /// Scales by a factor that the device has yet to work out. `factor` is called, on either thread,
  /// only if a gradient is still there at the next round or `finish_reduction`.
  void scale_later(std::function<double()> factor);
  /// Sets a gradient to None. All ranks must call it together.
  void drop(int parameter);

  /// An update takes the gradient. One that is dropped without this takes its quantization error
  /// along, which error feedback would otherwise add to a later step.
  void mark_applied(int parameter) { claims_[parameter].unapplied = false; }
  /// Discards the quantization errors of all gradients so far.
  void discard_residuals();
  /// The parameters whose errors have been discarded since the last call, for Replicas to clear.
  std::set<int> take_stale_residuals() { return std::exchange(stale_in_replicas_, {}); }

  /// Makes a missing gradient zero, as a replica has one; the next `finish_reduction` stores it.
  /// All ranks must call it together.
  void expect(int parameter, int sparse_dims);
  /// Records that the caller has written the replicas' sum to the span's shard, on all ranks.
  void replace(int span, Sum sum) { sums_[span] = std::move(sum); }

  /// The replicas' sum is on its way into these gradients' shards. `await` must wait for that, on
  /// any thread; it is called before they are used. All ranks must call it together.
  void all_reduce_early(const std::set<int>& parameters, std::function<void()> await);
  Early early(int parameter) const { return claims_[parameter].early; }
  /// The parameters whose `early` is not kNo.
  std::set<int> all_reduced_early() const;
  /// Once all replicas have the same gradients.
  void forget_early() {
    for (Claims& claims : claims_) claims.early = Early::kNo;
  }

  /// This rank's elements of a span's sum, without its factor.
  Lease lease_sum(int span, Access access = Access::kRead) const;
  /// By parameter: the sum of the gradient's squares over this rank's shard.
  std::vector<double> squares();
  /// The squared norm of each of `spans` over this rank's shard, with no wait for the device. They
  /// must have gradients, and those on the device.
  at::Tensor squares_on_device(const std::vector<int>& spans) const;

 private:
  /// One rank's part cannot be taken back out of a sum. So the first rank to drop a gradient drops
  /// it for all, and the others that had a part in it must follow before the next step.
  struct Claims {
    RankSet holding;
    RankSet must_drop;
    int dropped_by = 0;
    int sparse_dims = 0;
    bool unapplied = false;
    bool unfinished = false;
    Early early = Early::kNo;
  };

  void clear(const RankSet& ranks, int parameter);
  void before_change(int parameter);
  void discard_residual(int parameter);
  void reduce_bucket(ReduceScatterer::Round round, bool last, ReduceScatterer& scatterer);
  /// Removes the spans that it applies from `by_span`.
  void apply(const ReduceScatterer::Round& round, ReduceScatterer::Addends& by_span);
  void spend(int span, const Values& total);
  void catch_up(Sum& sum) const;
  void add(ReduceScatterer::Addends by_span);
  void add_to(int span, const Values& total, std::vector<Addend>& addends);

  ShardStore& store_;
  const Layout& layout_;
  /// A power of two on each contribution, so that an fp16 sum overflows only if the mean would.
  double damping_;
  double incoming_factor_;
  std::vector<Claims> claims_;
  std::vector<Sum> sums_;
  /// Parameters whose residuals must be cleared before their next use.
  std::set<int> stale_in_scatterer_;
  std::set<int> stale_in_replicas_;
  std::function<double()> late_factor_;
  std::function<void()> await_early_ = [] {};
  Applier applier_;
  Buffer applied_;
};

}  // namespace aliquot
