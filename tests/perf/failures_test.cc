// Tests that a wrong result, a timeout or a missed limit fails a run.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

TEST_F(PerfTest, OneWrongBitFailsTheRunAndKeepsTheOldFile) {
  const Outcome outcome = Fail(1,
                               R"(echo old >r.json; "$HCCL" run -n 2 )" + WithFault("bit") +
                                   "allreduce -e 64K -J r.json --force",
                               "2 elements were wrong");
  EXPECT_THAT(outcome.out, HasSubstr("# Out of bounds values : 2 FAILED"));
  EXPECT_EQ(Read("r.json"), "old\n");
}

TEST_F(PerfTest, AStaleResultFailsTheRun) {
  Fail(1, WithFault("stale") + "allreduce -e 1K", "256 elements were wrong");
}

TEST_F(PerfTest, TimesOut) {
  Fail(1, R"("$HCCL" run -n 2 )" + WithFault("absent") + "allreduce -e 8 -T 1", "HCCL_TIMEOUT");
}

TEST_F(PerfTest, RefusesWhatMemoryCannotHold) {
  Fail(1, Ranks(2) + "allreduce -b 8 -e 512T -f 2", "not enough memory: 4 buffers of 512 TiB");
}

TEST_F(PerfTest, FailsBelowABandwidth) {
  const std::string command = Ranks(2) + "allreduce barrier -b 64K -e 64K -n 1 ";
  Fail(1, command + "--min-busbw 900TB/s", "allreduce averages");
  Fail(1, "NCCL_TESTS_MIN_BW=1e6 " + command, "below 900000 GB/s");
  Succeed(command + "--min-busbw 1kB/s");
}

TEST_F(PerfTest, ASoakStopsAtOneWrongCall) {
  const Outcome outcome =
      Fail(1, R"("$HCCL" run -n 2 )" + WithFault("late") + "allreduce -e 8 -n 4 -w 0 --soak 1h",
           "1 elements were wrong");
  EXPECT_THAT(outcome.out, HasSubstr("6 cycles, 52 calls, 1 wrong"));
}

}  // namespace
}  // namespace hccl::perf_test
