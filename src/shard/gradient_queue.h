#pragma once

#include <deque>
#include <map>

#include "shard/shards.h"

namespace aliquot {

/// Takes this rank's gradients as backward makes them, and gets them to the Reducer: at once and a
/// unit at a time where gradients are sharded, or summed here until the next step where they are
/// whole. Not thread-safe.
class GradientQueue {
 public:
  /// Adds a gradient to `sum`; or, unless it is `adding`, writes one there.
  using Adder = std::function<void(at::Tensor sum, bool adding)>;

  explicit GradientQueue(Shards& shards);

  /// `gradient` is flat, and nothing else may change it. Waits while too many bytes are on their
  /// way.
  void add(int parameter, at::Tensor gradient, double factor, int sparse_dims);
  /// For an fp32 parameter. False, with nothing done, unless its whole sum is on this rank's
  /// device.
  bool add_in_place(int parameter, const Adder& adder);
  /// Forgets what was added for `parameter`, leaving a gradient of zero or none.
  void clear(int parameter, bool zero);
  /// Sends what is waiting for the rest of its unit. Does not wait.
  void flush();
  /// Collective, straight after a meeting that followed a flush. Completes the sum over ranks.
  void finish(const std::string& call);

 private:
  struct Gradient {
    /// Undefined if it is in the local plane.
    at::Tensor values;
    int sparse_dims = 0;
    Ledger::Entry entry;
  };
  /// Gradients of one unit, by parameter.
  struct Batch {
    int unit = 0;
    double factor = 1;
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
  };

  void prepare_local(int parameter);
  void add_locally(int parameter, const at::Tensor& gradient, double factor, int sparse_dims);
  void send_local_sums(const std::string& call);
  void announce_clears();
  void send(const std::deque<Batch>::iterator& batch);
  void post(Batch& batch, bool every_bucket);
  void release_sent(int64_t bytes_allowed);

  Shards& shards_;
  const Layout& layout_;
  Contribution clears_;
  Sequencer::Ticket cleared_;
  std::deque<Batch> open_;
  std::deque<Batch> sent_;
  std::vector<Local> local_;
  /// By unit: its parameters that have elements.
  std::vector<size_t> expected_;
  int64_t budget_;
};

}  // namespace aliquot
