#include "base/process_wide.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace aliquot {
namespace {

/// `changing` is set only under the mutex.
template <int kNumber>
struct Tally : ProcessState {
  void before_fork() override { ++forks; }
  void in_forked_child() override { in_child = true; }

  bool is_whole_in_child() { return mutex.try_lock() && !changing && in_child; }

  bool changing = false;
  bool in_child = false;
  int forks = 0;
};

template <class Outer, class Inner>
void change_nested(const std::atomic<bool>& stop) {
  while (!stop) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    const std::lock_guard outer(process_wide<Outer>().mutex);
    process_wide<Outer>().changing = true;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    const std::lock_guard inner(process_wide<Inner>().mutex);
    process_wide<Outer>().changing = false;
  }
}

TEST(ProcessWide, AChildFindsEveryStateWholeHoweverTheLocksNest) {
  auto& first = process_wide<Tally<0>>();
  auto& second = process_wide<Tally<1>>();
  auto& third = process_wide<Tally<2>>();
  std::atomic<bool> stop = false;
  // One thread nests in the order in which the states were made, and one against it.
  std::thread forward([&] { change_nested<Tally<0>, Tally<1>>(stop); });
  std::thread backward([&] { change_nested<Tally<2>, Tally<1>>(stop); });
  constexpr int kForks = 30;
  for (int turn = 0; turn < kForks; ++turn) {
    const pid_t child = ::fork();
    if (child == 0) {
      const bool whole =
          first.is_whole_in_child() && second.is_whole_in_child() && third.is_whole_in_child();
      ::_exit(whole ? 0 : 1);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  stop = true;
  forward.join();
  backward.join();
  EXPECT_EQ(first.forks, kForks);
  EXPECT_FALSE(first.in_child);
}

}  // namespace
}  // namespace aliquot
