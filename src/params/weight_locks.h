// A readers-writer lock on all weights of the process, so that a thread which evaluates a model
// never reads, or leaves in a cache, shards that the training thread is changing. Writers go first.
// Both locks nest, in either order. Backward passes work for the training thread, and take neither.
#pragma once

namespace aliquot {

/// Around an operator that uses weights.
class WeightReadLock {
 public:
  WeightReadLock();
  WeightReadLock(const WeightReadLock&) = delete;
  WeightReadLock& operator=(const WeightReadLock&) = delete;
  ~WeightReadLock();

 private:
  bool counted_;
};

/// Around a change of the shards.
class WeightWriteLock {
 public:
  WeightWriteLock();
  WeightWriteLock(const WeightWriteLock&) = delete;
  WeightWriteLock& operator=(const WeightWriteLock&) = delete;
  ~WeightWriteLock();
};

}  // namespace aliquot
