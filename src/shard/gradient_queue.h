#pragma once

#include <deque>
#include <map>

#include "shard/shards.h"

namespace aliquot {

/// Takes this rank's gradients as backward makes them, and gets them to the Reducer. Sharded
/// gradients (stages 2 and 3) are sent at once, a unit at a time. Unsharded ones accumulate in the
/// local buffer until the step; or, with Policy::separate_sums, until a unit has had as many
/// backward passes as in any step before. Not thread-safe.
class GradientQueue {
 public:
  /// Adds a gradient to `sum`; or, unless it is `adding`, writes one there.
  using Adder = std::function<void(at::Tensor sum, bool adding)>;

  /// Gives a range of a flat gradient's elements.
  using Pieces = std::function<at::Tensor(Range)>;

  explicit GradientQueue(Shards& shards);

  /// `gradient` is flat, and nothing else may change it. Waits while too many bytes are in flight.
  /// See Contribution::last for `last`.
  void add(int parameter, at::Tensor gradient, double factor, int sparse_dims, bool last);
  /// The same for a dense gradient that is too large to be whole, and has a unit to itself.
  void add_in_pieces(int parameter, const Pieces& pieces, double factor, bool last);
  /// The same for some `elements` of a sharded gradient, such as a few experts'.
  void add_slice(int parameter, Range elements, const Pieces& pieces, double factor, bool last);
  /// Lets `adder` accumulate an fp32 parameter's gradient in place. False, with nothing done,
  /// unless the whole accumulator is on this rank's device.
  bool add_in_place(int parameter, const Adder& adder);
  /// Forgets what was added for `parameter`, leaving a gradient of zero or none.
  void clear(int parameter, bool zero);
  /// Sends the gradients of units that are not complete yet. Does not wait.
  void flush();
  /// Collective, straight after a sync point that followed a `flush`. Finishes the reduction.
  void finish(const std::string& call);
  /// The next step expects no number of passes, as the first does not.
  void forget_passes() { std::ranges::fill(most_passes_, 0); }
  /// For the parameter server, in place of `finish`: this rank's gradients, by bucket. They stay in
  /// the local buffer until they are cleared.
  std::vector<Contribution> local_sums() const;

 private:
  struct Gradient {
    /// Undefined if the gradient is in the local buffer.
    at::Tensor values;
    int sparse_dims = 0;
    Ledger::Entry entry;
    std::shared_ptr<void> recorded;
    /// The one span that `values` are of; -1 if they are all of the gradient.
    int span = -1;
  };
  /// Gradients of one unit, by parameter.
  struct Batch {
    int unit = 0;
    double factor = 1;
    bool last = true;
    int64_t bytes = 0;
    std::map<int, Gradient> gradients = {};
    /// By bucket, in order. They and the tensors are freed on this thread, as that may need Python.
    std::vector<Sequencer::WorkHandle> handles = {};
  };
  struct Local {
    Reducer::State state = Reducer::State::kNone;
    int sparse_dims = 0;
    /// Whether the shards hold a sum from before, which this rank has not cleared.
    bool summed = false;
    /// The gradient was set to zero, and not to None.
    bool zeroed = false;
    int passes = 0;
  };

  /// The local buffer may be the memory of the last sum, which a slower rank may still be reading.
  void wait_for_readers(int parameter);
  bool is_unsharded(int parameter) const;
  void prepare_local(int parameter);
  void add_locally(int parameter, const Pieces& pieces, double factor, int sparse_dims);
  void count_local_pass(int parameter);
  Batch local_batch(int unit) const;
  /// Gives the handle of the unit's last bucket.
  Sequencer::WorkHandle send_local_sum(int unit);
  void send_local_sums(const std::string& call);
  void announce_clears();
  void send(const std::deque<Batch>::iterator& batch);
  /// Also gives the tensor of each span, unless the gradients are in the local buffer.
  std::pair<Contribution, std::vector<at::Tensor>> contribution_of(const Batch& batch,
                                                                   int bucket) const;
  void enqueue(Batch& batch, bool every_bucket);
  void release_sent(int64_t bytes_allowed);

  Shards& shards_;
  const Layout& layout_;
  Contribution clears_;
  Sequencer::WorkHandle cleared_;
  /// No round of this rank's is known to have run since the last `finish`; or none with its clears.
  bool sums_are_readable_ = false;
  bool cleared_sums_are_readable_ = false;
  std::deque<Batch> open_;
  std::deque<Batch> sent_;
  std::vector<Local> local_;
  /// By parameter: the most passes that a step has had.
  std::vector<int> most_passes_;
  /// By unit: the last round that reads its local buffer, if that was sent before the step.
  std::vector<Sequencer::WorkHandle> sent_early_;
  /// By unit: how many of its parameters have elements.
  std::vector<size_t> expected_;
  int64_t budget_;
};

}  // namespace aliquot
