// A readers-writer lock on all weights of the process, so that a thread which evaluates a model
// never reads, or leaves in a cache, shards that the training thread is changing. Writers go first.
// Both locks nest, in either order.
#pragma once

#include <cstddef>

namespace aliquot {

/// Held around an operator that uses weights; not in backward, which works for the training thread.
class WeightReadLock {
 public:
  WeightReadLock();
  WeightReadLock(const WeightReadLock&) = delete;
  WeightReadLock& operator=(const WeightReadLock&) = delete;
  ~WeightReadLock();

 private:
  bool counted_;
};

/// Whether this thread holds a WeightReadLock.
bool is_reading_weights();

/// Held around a change of the shards.
class WeightWriteLock {
 public:
  WeightWriteLock();
  WeightWriteLock(const WeightWriteLock&) = delete;
  WeightWriteLock& operator=(const WeightWriteLock&) = delete;
  ~WeightWriteLock();

 private:
  bool outermost_ = false;
  /// This thread's read locks, given up meanwhile so that two such threads cannot deadlock.
  size_t reads_ = 0;
};

}  // namespace aliquot
