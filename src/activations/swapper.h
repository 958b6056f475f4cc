#pragma once

#include <deque>

#include "activations/value.h"

namespace aliquot {

/// Offloads one model's activations to a tier, and brings them back. Use it under `values_mutex`.
///
/// A value is offloaded only once the program has dropped it, so nothing can write it on the way.
class Swapper {
 public:
  /// With no tier, nothing moves. `account` counts what is in memory.
  Swapper(std::shared_ptr<Tier> tier, at::Device device, std::shared_ptr<Ledger> account)
      : tier_(std::move(tier)), device_(device), account_(std::move(account)) {}

  /// Makes a value that has just been held a candidate for offloading.
  void add(const ValuePtr& value);

  /// Starts to offload the values that are due and can go, but for those that the operator at
  /// `position` has saved. Then waits until at most `headroom` bytes are still in flight.
  void send(int64_t headroom, int64_t position = -1);

  /// The bytes that may be in flight in a pass that has no plan.
  int64_t unplanned_headroom() const;

  /// Reads an offloaded `value` back, waits for it, and holds it until `drop_far`.
  c10::Storage fetch(const ValuePtr& value);
  /// Starts to read `value`, if it fits in `headroom` beside the copies in flight. False otherwise.
  bool prefetch(const ValuePtr& value, int64_t headroom);
  bool any_prefetched();
  /// Lets go of the fetched values that no operator at or shortly before `position` has saved.
  void drop_far(int64_t position);

  /// Frees `bytes` if it can, whatever the plan was.
  void relieve(int64_t bytes);

  /// Counts `bytes` among the activations of the model whose pass ran an operator last.
  static Ledger::Entry count_for_running_pass(int64_t bytes);

  /// The tier that activations are offloaded to, or null.
  Tier* tier() const { return tier_.get(); }

 private:
  using Queue = std::deque<std::weak_ptr<Value>>;

  void start_writing(const ValuePtr& value);
  void start_reading(const ValuePtr& value);
  static void finish(Value& value);
  void finish_writes(int64_t headroom);

  std::shared_ptr<Tier> tier_;
  at::Device device_;
  std::shared_ptr<Ledger> account_;
  /// Each value is in one of the five queues at a time, oldest first.
  Queue kept_;
  Queue leaving_;
  Queue writing_;
  Queue prefetched_;
  Queue fetched_;
  size_t next_sweep_ = 0;
  int64_t largest_ = 0;
};

}  // namespace aliquot
