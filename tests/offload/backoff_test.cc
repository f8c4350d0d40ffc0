#include "offload/backoff.h"

#include <gtest/gtest.h>

#include <future>

namespace hccl {
namespace {

// Returns whether a new thread is told to sleep within `limit`. A thread remembers its yields.
bool SleepsWithin(std::chrono::milliseconds limit, uint64_t takeovers_per_yield) {
  const auto wait = [=] {
    Backoff backoff(/*spins=*/false);
    uint64_t takeovers = 0;
    const auto count = [&] { return takeovers += takeovers_per_yield; };
    for (const auto end = std::chrono::steady_clock::now() + limit;
         std::chrono::steady_clock::now() < end;) {
      if (backoff.Pause(/*contended=*/false, count)) return true;
    }
    return false;
  };
  return std::async(std::launch::async, wait).get();
}

TEST(Backoff, SleepsUnlessOtherThreadsKeepTakingItsWorkOver) {
  EXPECT_TRUE(SleepsWithin(std::chrono::minutes(1), 0));
  // There are so many that no yield counts as slow, however busy the machine is.
  EXPECT_FALSE(SleepsWithin(std::chrono::milliseconds(20), 1'000'000));
}

}  // namespace
}  // namespace hccl
