#pragma once

#include <deque>
#include <map>

#include "shard/shards.h"

namespace aliquot {

/// Takes this rank's gradients as backward makes them, and gets them to the Reducer: at once and a
/// unit at a time where gradients are sharded, or summed here until the next step where they are
/// whole. With separate sums, a unit's are sent as soon as they have had as many backward passes as
/// any step before had. Not thread-safe.
class GradientQueue {
 public:
  /// Adds a gradient to `sum`; or, unless it is `adding`, writes one there.
  using Adder = std::function<void(at::Tensor sum, bool adding)>;

  explicit GradientQueue(Shards& shards);

  /// `gradient` is flat, and nothing else may change it. Waits while too many bytes are on their
  /// way. See Contribution for `last`.
  void add(int parameter, at::Tensor gradient, double factor, int sparse_dims, bool last);
  /// For an fp32 parameter. False, with nothing done, unless its whole sum is on this rank's
  /// device.
  bool add_in_place(int parameter, const Adder& adder);
  /// Forgets what was added for `parameter`, leaving a gradient of zero or none.
  void clear(int parameter, bool zero);
  /// Sends what is waiting for the rest of its unit. Does not wait.
  void flush();
  /// Collective, straight after a meeting that followed a flush. Completes the sum over ranks.
  void finish(const std::string& call);
  /// Where the policy is `served`, in place of that: this rank's gradients, by bucket. They stay
  /// here until they are cleared.
  std::vector<Contribution> local_sums() const;

 private:
  struct Gradient {
    /// Undefined if it is in the local plane.
    at::Tensor values;
    int sparse_dims = 0;
    Ledger::Entry entry;
    std::shared_ptr<void> recorded;
  };
  /// Gradients of one unit, by parameter.
  struct Batch {
    int unit = 0;
    double factor = 1;
    bool last = true;
    int64_t bytes = 0;
    std::map<int, Gradient> gradients = {};
    /// Of its buckets, in order. They and the tensors end on this thread: freeing one may need
    /// Python.
    std::vector<Sequencer::Ticket> tickets = {};
  };
  struct Local {
    Reducer::State state = Reducer::State::kNone;
    int sparse_dims = 0;
    /// Whether the shards hold a sum from before, which this rank has not cleared.
    bool summed = false;
    /// It was set to zero, and not to none.
    bool zeroed = false;
    int passes = 0;
  };

  void prepare_local(int parameter);
  void add_locally(int parameter, const at::Tensor& gradient, double factor, int sparse_dims);
  void count_local_pass(int parameter);
  Batch local_batch(int unit) const;
  /// Gives the last ticket.
  Sequencer::Ticket send_local_sum(int unit);
  void send_local_sums(const std::string& call);
  void announce_clears();
  void send(const std::deque<Batch>::iterator& batch);
  /// With the tensor of each of its spans, unless they are in the local plane.
  std::pair<Contribution, std::vector<at::Tensor>> contribution_of(const Batch& batch,
                                                                   int bucket) const;
  void post(Batch& batch, bool every_bucket);
  void release_sent(int64_t bytes_allowed);

  Shards& shards_;
  const Layout& layout_;
  Contribution clears_;
  Sequencer::Ticket cleared_;
  std::deque<Batch> open_;
  std::deque<Batch> sent_;
  std::vector<Local> local_;
  /// By parameter: the most passes that a step has had.
  std::vector<int> most_passes_;
  /// By unit: the last round that reads its local plane, if it was sent before the step.
  std::vector<Sequencer::Ticket> sent_early_;
  /// By unit: its parameters that have elements.
  std::vector<size_t> expected_;
  int64_t budget_;
};

}  // namespace aliquot
