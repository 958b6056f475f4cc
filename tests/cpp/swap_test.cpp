#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <deque>
#include <thread>

#include "base/extents.h"
#include "errors.h"
#include "io/swap_file.h"
#include "scratch.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

/// Bytes at a chosen distance past a block's start.
struct PlacedBytes {
  PlacedBytes(int64_t size, int64_t lead) : memory(size + 2 * kBlockBytes, '?') {
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(memory.data()));
    data = memory.data() + (round_up(address, kBlockBytes) - address) + lead % kBlockBytes;
  }

  std::vector<char> memory;
  char* data;
};

class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit lower{bytes, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &lower);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() { ::setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

std::string read_back(SwapFile& file, Range bytes) {
  std::string text(bytes.size(), '?');
  file.wait(file.start(false, bytes, text.data()));
  return text;
}

/// Makes random requests without waiting in between, and checks every read against a string.
void compare_with_memory(SwapFile& file, int64_t size, int requests, unsigned seed) {
  struct Pending {
    PlacedBytes bytes;
    std::string expected = {};
    SwapFile::Work work = nullptr;
  };
  std::mt19937 random(seed);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const Range room = file.reserve(size);
  std::string model(size, '\0');
  std::deque<Pending> pending;
  for (int i = 0; i < requests; ++i) {
    const int64_t begin = below(3) == 0 ? below(size) / kBlockBytes * kBlockBytes : below(size);
    const int64_t length = below(std::min(size - begin, below(2) == 0 ? 5000 : size) + 1);
    const Range bytes = Range{begin, begin + length}.shifted(room.begin);
    Pending& next = pending.emplace_back(Pending{{length, below(2) == 0 ? begin : below(64)}});
    if (below(2) == 0) {
      for (int64_t at = 0; at < length; at += 251) {
        std::fill_n(next.bytes.data + at, std::min<int64_t>(251, length - at), random());
      }
      model.replace(begin, length, next.bytes.data, length);
      next.work = file.start(true, bytes, next.bytes.data);
    } else {
      next.expected = model.substr(begin, length);
      next.work = file.start(false, bytes, next.bytes.data);
    }
  }
  for (const Pending& each : pending) {
    file.wait(each.work);
    EXPECT_TRUE(each.expected == std::string_view(each.bytes.data, each.expected.size())) << seed;
  }
  EXPECT_TRUE(read_back(file, {room.begin, room.begin + size}) == model) << seed;
  file.release(room);
}

TEST(Extents, AgreeWithASetOfPositions) {
  constexpr int64_t kSize = 40;
  std::mt19937 random(1);
  const auto any_range = [&] {
    const auto begin = static_cast<int64_t>(random() % kSize);
    return Range{begin, std::min(kSize, begin + static_cast<int64_t>(random() % 12))};
  };
  Extents extents;
  std::string model(kSize, '.');
  for (int i = 0; i < 2000; ++i) {
    const Range range = any_range();
    const bool adding = random() % 2 == 0;
    adding ? extents.add(range) : extents.remove(range);
    model.replace(range.begin, range.size(), range.size(), adding ? '#' : '.');

    const Range asked = any_range();
    std::string seen(asked.size(), '#');
    for (const Range gap : extents.gaps(asked)) {
      seen.replace(gap.begin - asked.begin, gap.size(), gap.size(), '.');
    }
    ASSERT_EQ(seen, model.substr(asked.begin, asked.size()));
    ASSERT_EQ(extents.touches(asked), seen.find('#') != std::string::npos);
    const auto taken = Extents(extents).take(5);
    ASSERT_EQ(taken ? static_cast<size_t>(taken->begin) : std::string::npos, model.find("#####"));
  }
}

TEST(SwapFile, OverlappingRequestsKeepTheirOrder) {
  const TempFolder folder;
  for (const bool direct : {true, false}) {
    SwapFile file(folder.path, nullptr, direct);
    compare_with_memory(file, 20'001, direct ? 400 : 40, 1);
    compare_with_memory(file, 5 * kMiB + 3, direct ? 16 : 6, 2);
  }
}

TEST(SwapFile, ThreadsShareItAndNeverSeeEachOthersBytes) {
  const TempFolder folder;
  SwapFile file(folder.path);
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 3; ++seed) {
    threads.emplace_back([&file, seed] {
      for (unsigned round = 0; round < 10; ++round) {
        compare_with_memory(file, 9 * kKiB * (1 + (seed + round) % 4), 12, 10 * seed + round);
      }
    });
  }
}

TEST(SwapFile, HasNoNameAndReusesItsSpace) {
  const TempFolder folder;
  SwapFile file(folder.path / "made");
  std::string text(10'000, 'x');
  const Range first = file.reserve(std::ssize(text));
  const auto unfinished =
      file.start(true, {first.begin, first.begin + std::ssize(text)}, text.data());
  file.release(first);
  const Range second = file.reserve(20'000);
  EXPECT_EQ(file.size(), round_up(20'000, kBlockBytes));
  EXPECT_EQ(read_back(file, second), std::string(second.size(), '\0'));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path / "made"));
  file.wait(unfinished);
}

TEST(SwapFile, AFullDiskIsNamedAndChangesNothing) {
  const TempFolder folder;
  SwapFile file(folder.path);
  const std::string expected = folder.path.string() + " has no room for 2.0 MiB (2097152 bytes)";
  {
    const FileSizeLimit limit(kMiB);
    EXPECT_NE(error_of([&] { file.reserve(2 * kMiB); }).find(expected), std::string::npos);
  }
  EXPECT_NE(error_of([&] { file.set_aside(kMiB << 40); }).find("no room"), std::string::npos);
  EXPECT_EQ(file.size(), 0);
  compare_with_memory(file, 9000, 10, 3);
}

TEST(SwapFile, AFailedWriteThatNobodyWaitsForIsNotLost) {
  const TempFolder folder;
  std::string reported;
  SwapFile file(folder.path, [&](const std::string& cause) { reported = cause; });
  const Range room = file.reserve(2 * kMiB);
  {
    const FileSizeLimit limit(kMiB);
    file.finish(file.start(true, {room.end - 4, room.end}, std::string("lost").data()));
  }
  EXPECT_NE(reported.find("cannot write to offload_dir " + folder.path.string()),
            std::string::npos);
  EXPECT_EQ(error_of([&] { read_back(file, {0, 4}); }), reported);
}

TEST(SwapFile, AForkedProcessIsRefusedAndHarmsNothing) {
  const TempFolder folder;
  auto file = std::make_unique<SwapFile>(folder.path);
  std::string text(4 * kMiB, 'x');
  const Range room = file->reserve(std::ssize(text));
  file->wait(file->start(true, room, text.data()));
  const PlacedBytes read(room.size(), 0);
  const auto work = file->start(false, room, read.data);
  const pid_t child = ::fork();
  if (child == 0) {
    const bool refused = error_of([&] { file->wait(work); }).starts_with("a forked process");
    file->finish(work);
    file->release(room);
    file = nullptr;
    ::_exit(refused ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  file->wait(work);
  EXPECT_TRUE(std::string_view(read.data, text.size()) == text);
}

TEST(Plan, OffloadedStateLeavesOnlyBuffersOnTheDevice) {
  constexpr int64_t kCount = 256 * kMiB;
  const ParameterSpec spec{"", {kCount / 64}, 0, Format::kBf16, 2};
  const Layout layout(std::vector(64, spec), 1, 8 * kMiB, Cut::kEven);
  Policy policy = zero_preset(3);
  policy.locations = {Location::kDisk, Location::kDisk, Location::kDisk};
  const StepPrediction all = predict_step(layout, policy, 0, 2, {});
  EXPECT_EQ(all.disk.total(), 14 * kCount);
  EXPECT_EQ(all.device.total(), all.device[Kind::kBuffers]);
  EXPECT_LT(all.device.total(), 100 * kMiB);
  EXPECT_EQ(all.disk_traffic.read, 18 * kCount);
  EXPECT_EQ(all.disk_traffic.written, 14 * kCount);

  // The CPU's update is sent the weights and gradients, and sends the weights back.
  policy.locations = {.optimizer = Location::kHost};
  const StepPrediction some = predict_step(layout, policy, 0, 2, {.accelerator = true});
  EXPECT_EQ(some.host.total() - some.host[Kind::kBuffers], 10 * kCount);
  EXPECT_EQ(some.host_traffic.written, 4 * kCount);
  EXPECT_EQ(some.host_traffic.read, 2 * kCount);
}

}  // namespace
}  // namespace aliquot
