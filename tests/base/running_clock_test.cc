#include "base/running_clock.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

namespace hccl {
namespace {

using namespace std::chrono_literals;

TEST(RunningClock, LeavesOutAStop) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    const RunningClock::time_point before = RunningClock::now();
    raise(SIGSTOP);
    const RunningClock::duration counted = RunningClock::now() - before;
    _exit(counted >= 0s && counted < 3 * RunningClock::kLongestGap ? 0 : 1);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, WUNTRACED), child);
  std::this_thread::sleep_for(3 * RunningClock::kLongestGap);
  kill(child, SIGCONT);
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(RunningClock, ReachesADeadlineThatIsManySleepsAwayAndNoSooner) {
  std::mutex mutex;
  std::condition_variable condition;
  std::unique_lock lock(mutex);
  const auto began = std::chrono::steady_clock::now();
  const RunningClock::time_point deadline = RunningClock::now() + 300ms;
  EXPECT_TRUE(RunningClock::WaitUntil(condition, lock, deadline, [] { return true; }));
  EXPECT_FALSE(RunningClock::WaitUntil(condition, lock, deadline, [] { return false; }));
  EXPECT_GE(std::chrono::steady_clock::now() - began, 300ms);
  EXPECT_EQ(RunningClock::SleepFor(deadline), 0s);
  EXPECT_EQ(RunningClock::SleepFor(RunningClock::time_point::max()), RunningClock::kLongestSleep);
}

}  // namespace
}  // namespace hccl
