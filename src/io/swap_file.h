#pragma once

#include <functional>
#include <memory>

#include "base/home_process.h"
#include "io/direct_file.h"

namespace aliquot {

/// Space on a disk that a few threads read and write while the caller goes on. Thread-safe.
///
/// Requests that touch the same bytes take effect in the order they were made. Data goes straight
/// to or from memory whose address equals its offset modulo `kBlockBytes`, and otherwise through
/// fixed buffers. After one request has failed, every wait throws. In a forked process requests
/// throw, and nothing waits.
class SwapFile {
 public:
  struct Request;
  using Work = std::shared_ptr<Request>;
  /// Told of the first failure, on one of the file's threads, since nobody may be waiting for it.
  using OnFailure = std::function<void(const std::string&)>;
  /// Called by each thread before it uses a request's memory, to wait until it may. Must not throw.
  using AwaitMemory = std::function<void()>;

  static constexpr int kThreads = 4;
  static constexpr int64_t kBounceBytes = 128 * kKiB;
  /// All the memory that it holds.
  static constexpr int64_t kMemoryBytes = kThreads * kBounceBytes;

  explicit SwapFile(const Path& folder, OnFailure on_failure = nullptr, bool direct = true);
  /// Finishes what was asked for.
  ~SwapFile();

  /// Whole blocks that read as zeros until they are written. Throws, naming the folder and the
  /// bytes, if the disk is too full, and the file is then as it was.
  Range reserve(int64_t bytes);
  /// Grows the file to `bytes`, for later reservations. Throws as `reserve` does.
  void set_aside(int64_t bytes);
  /// Frees what `reserve` gave. Requests on those bytes may still be under way.
  void release(Range reserved);
  int64_t size() const;

  /// Starts a write or a read. The memory is in use until the work is done.
  [[nodiscard]] Work start(bool writing, Range bytes, void* memory,
                           AwaitMemory await_memory = nullptr);
  bool done(const Work& work) const;
  /// Waits until the memory is free again, whether or not the request succeeded.
  void finish(const Work& work) const noexcept;
  /// Calls `finish`, and throws if anything has failed.
  void wait(const Work& work) const;

 private:
  struct State;

  HomeProcess home_;
  std::unique_ptr<State> state_;
};

}  // namespace aliquot
