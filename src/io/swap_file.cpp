#include "io/swap_file.h"

#include <array>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "base/extents.h"

namespace aliquot {

struct SwapFile::Request {
  AwaitMemory await_memory;
  int64_t parts_left = 0;
};

namespace {

/// A request is cut at multiples of this, so that the threads share it.
constexpr int64_t kSwapPartBytes = 2 * kMiB;
/// How far into the queue a thread looks for a part that is free to start.
constexpr int kSwapLookahead = 64;

Range blocks_around(Range bytes) {
  return {bytes.begin / kBlockBytes * kBlockBytes, round_up(bytes.end, kBlockBytes)};
}

struct SwapPart {
  SwapFile::Work request;
  bool writing = false;
  Range bytes;
  std::byte* memory = nullptr;
  /// For a read: what was never written, and so holds whatever an earlier owner left.
  std::vector<Range> gaps = {};
  /// For a write: whether its first and last blocks have other bytes that must stay.
  bool keep_before = false;
  bool keep_after = false;
  bool started = false;

  std::byte* at(int64_t offset) const { return memory + (offset - bytes.begin); }
  bool all_zero() const { return gaps.size() == 1 && gaps.front() == bytes; }
  bool must_follow(const SwapPart& earlier) const {
    return (writing || earlier.writing) &&
           !intersect(blocks_around(bytes), blocks_around(earlier.bytes)).empty();
  }
};

struct alignas(kBlockBytes) Bounce {
  std::array<std::byte, SwapFile::kBounceBytes> bytes;
};

int move_through(Bounce& bounce, DirectFile& file, const SwapPart& part, Range range) {
  if (range.empty()) return 0;
  for (const Range blocks : split(blocks_around(range), SwapFile::kBounceBytes)) {
    const Range own = intersect(blocks, range);
    const auto place = [&](int64_t offset) {
      return bounce.bytes.data() + (offset - blocks.begin);
    };
    const auto keep = [&](int64_t block) {
      return file.transfer(false, {block, block + kBlockBytes}, place(block));
    };
    int code = 0;
    if (part.writing) {
      const bool before = part.keep_before && own.begin > blocks.begin;
      const bool after = part.keep_after && own.end < blocks.end;
      if (before) code = keep(blocks.begin);
      if (code == 0 && after && !(before && blocks.size() == kBlockBytes)) {
        code = keep(blocks.end - kBlockBytes);
      }
      std::memcpy(place(own.begin), part.at(own.begin), own.size());
      if (code == 0) code = file.transfer(true, blocks, place(blocks.begin));
    } else {
      code = file.transfer(false, blocks, place(blocks.begin));
      std::memcpy(part.at(own.begin), place(own.begin), own.size());
    }
    if (code != 0) return code;
  }
  return 0;
}

int move_part(Bounce& bounce, DirectFile& file, const SwapPart& part) {
  const Range bytes = part.bytes;
  const Range inner{round_up(bytes.begin, kBlockBytes), bytes.end / kBlockBytes * kBlockBytes};
  if (inner.empty() || reinterpret_cast<uintptr_t>(part.at(inner.begin)) % kBlockBytes != 0) {
    return move_through(bounce, file, part, bytes);
  }
  int code = file.transfer(part.writing, inner, part.at(inner.begin));
  if (code == 0) code = move_through(bounce, file, part, {bytes.begin, inner.begin});
  if (code == 0) code = move_through(bounce, file, part, {inner.end, bytes.end});
  return code;
}

}  // namespace

struct SwapFile::State {
  State(const Path& folder, OnFailure on_failure, bool direct)
      : folder(folder), on_failure(std::move(on_failure)), file(folder, direct) {}

  /// Needs the mutex.
  void grow(int64_t size) {
    const int64_t before = file.size();
    if (const int code = file.grow(size); code != 0) {
      fail("offload_dir ", folder.string(), " has no room for ", format_bytes(size), " (", size,
           " bytes): ", system_message(code),
           code == ENOSPC
               ? concat(", with ", format_bytes(before + file.free_bytes()), " to be had")
               : "",
           "; make room there, or name a folder on another disk");
    }
    unused.add({before, size});
  }

  /// The first part that is free to start. Needs the mutex.
  std::list<SwapPart>::iterator next_part() {
    auto part = queue.begin();
    for (int seen = 0; part != queue.end() && seen < kSwapLookahead; ++part, ++seen) {
      const auto blocks_it = [&](const SwapPart& earlier) { return part->must_follow(earlier); };
      if (!part->started && std::none_of(queue.begin(), part, blocks_it)) return part;
    }
    return queue.end();
  }

  /// Needs the mutex.
  std::string describe_failure(const SwapPart& part, int code) const {
    return concat("cannot ", part.writing ? "write to" : "read from", " offload_dir ",
                  folder.string(), ", where ", format_bytes(file.size()), " (", file.size(),
                  " bytes) are needed: ", system_message(code),
                  "; what was offloaded is lost or only partly updated, so start again from a "
                  "checkpoint, on a sound disk with that much room");
  }

  void serve(const std::stop_token& stop) {
    // SIGXFSZ then fails the call instead of the process, and the rest go to the program's threads.
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const auto bounce = std::make_unique<Bounce>();
    std::unique_lock lock(mutex);
    auto part = queue.end();
    while (work_ready.wait(lock, stop, [&] { return (part = next_part()) != queue.end(); })) {
      part->started = true;
      if (next_part() != queue.end()) work_ready.notify_one();
      if (part->request->await_memory) {
        lock.unlock();
        part->request->await_memory();
        lock.lock();
      }
      if (!failure) {
        lock.unlock();
        const int code = part->all_zero() ? 0 : move_part(*bounce, file, *part);
        for (const Range gap : part->gaps) std::memset(part->at(gap.begin), 0, gap.size());
        lock.lock();
        if (code != 0 && !failure) {
          const std::string cause = failure.emplace(describe_failure(*part, code));
          lock.unlock();
          if (on_failure) on_failure(cause);
          lock.lock();
        }
      }
      if (--part->request->parts_left == 0) progress.notify_all();
      queue.erase(part);
    }
  }

  const Path folder;
  const OnFailure on_failure;
  DirectFile file;

  std::mutex mutex;
  std::condition_variable_any work_ready;
  std::condition_variable progress;
  Extents unused;
  /// The bytes that will have been written once the queue is empty.
  Extents written;
  std::list<SwapPart> queue;
  std::optional<std::string> failure;
  /// Last, so that they finish the queue before anything else is destroyed.
  std::vector<std::jthread> threads;
};

SwapFile::SwapFile(const Path& folder, OnFailure on_failure, bool direct)
    : state_(std::make_unique<State>(folder, std::move(on_failure), direct)) {
  static std::atomic<bool> noticed = false;
  if (state_->file.in_memory() && !noticed.exchange(true)) {
    notice(concat("offload_dir ", folder.string(),
                  " is on tmpfs, which is memory, so offloading there saves none; name a folder "
                  "on a disk"));
  }
  for (int i = 0; i < kThreads; ++i)
    state_->threads.emplace_back(std::bind_front(&State::serve, state_.get()));
}

SwapFile::~SwapFile() {
  if (home_.forked()) std::ignore = state_.release();
}

Range SwapFile::reserve(int64_t bytes) {
  home_.require();
  const int64_t size = round_up(bytes, kBlockBytes);
  if (size == 0) return {};
  const std::lock_guard lock(state_->mutex);
  while (true) {
    if (const auto found = state_->unused.take(size)) return *found;
    const int64_t end = state_->file.size();
    state_->grow(end + size - state_->unused.run_before(end));
  }
}

void SwapFile::set_aside(int64_t bytes) {
  home_.require();
  const std::lock_guard lock(state_->mutex);
  state_->grow(round_up(bytes, kBlockBytes));
}

void SwapFile::release(Range reserved) {
  if (home_.forked()) return;
  const std::lock_guard lock(state_->mutex);
  state_->written.remove(reserved);
  state_->unused.add(reserved);
}

int64_t SwapFile::size() const {
  home_.require();
  const std::lock_guard lock(state_->mutex);
  return state_->file.size();
}

SwapFile::Work SwapFile::start(bool writing, Range bytes, void* memory, AwaitMemory await_memory) {
  home_.require();
  auto work = std::make_shared<Request>(Request{std::move(await_memory)});
  const std::lock_guard lock(state_->mutex);
  for (int64_t begin = bytes.begin; begin < bytes.end;) {
    const int64_t end = std::min(bytes.end, blocks_around({begin, begin}).begin + kSwapPartBytes);
    SwapPart part{
        work, writing, {begin, end}, static_cast<std::byte*>(memory) + (begin - bytes.begin)};
    if (writing) {
      const Range blocks = blocks_around(part.bytes);
      part.keep_before = state_->written.touches({blocks.begin, begin});
      part.keep_after = state_->written.touches({end, blocks.end});
      state_->written.add(part.bytes);
    } else {
      part.gaps = state_->written.gaps(part.bytes);
    }
    state_->queue.push_back(std::move(part));
    ++work->parts_left;
    begin = end;
  }
  state_->work_ready.notify_one();
  return work;
}

bool SwapFile::done(const Work& work) const {
  if (home_.forked()) return true;
  const std::lock_guard lock(state_->mutex);
  return work->parts_left == 0;
}

void SwapFile::finish(const Work& work) const noexcept {
  if (home_.forked()) return;
  std::unique_lock lock(state_->mutex);
  state_->progress.wait(lock, [&] { return work->parts_left == 0; });
}

void SwapFile::wait(const Work& work) const {
  home_.require();
  finish(work);
  const std::lock_guard lock(state_->mutex);
  if (state_->failure) fail(*state_->failure);
}

}  // namespace aliquot
