#include <gmock/gmock.h>

#include "cli/shell.h"

namespace hccl {
namespace {

// Rank 1 is frozen in the middle of a benchmark, and the others wait for it.
TEST(StatusCommand, ShowsAStuckJob) {
  const Outcome outcome = Shell(R"sh(
    HCCL_ALGO=ring $hccl run -n 3 sh -c 'echo $$ >pid$HCCL_RANK
      exec "${HCCL_COMMAND%/*}/hccl-perf" allreduce -b 64K -e 64K -n 1000000 >/dev/null' &
    job=$!
    await() {
      for try in $(seq 300); do
        $hccl status "$(cat $1)" >text 2>&1; grep -q "$2" text && return; sleep 0.1
      done 2>/dev/null
    }
    await pid0 'last finished allreduce(16384'
    kill -STOP "$(cat pid1)"
    $hccl status "$(cat pid1)"
    await pid2 'has waited.* for rank 1'
    cat text
    $hccl status --json " $(cat pid0)" | jq -c '[.version, .communicators[0].ranks[].state]'
    kill -CONT "$(cat pid1)"; kill $job; wait)sh");
  EXPECT_THAT(outcome.output, testing::HasSubstr("none of its ranks on this host answers"));
  EXPECT_THAT(outcome.output, testing::ContainsRegex("rank 1, process [0-9]+ on .*: silent\n"));
  EXPECT_THAT(outcome.output,
              testing::ContainsRegex(": waiting; last finished [^\n]*\n"
                                     " +[^\n]* #[0-9]+ has waited [^\n]* for rank 1: entry #"));
  EXPECT_THAT(outcome.output, testing::HasSubstr(R"([1,"waiting","silent","waiting"])"));
}

TEST(StatusCommand, SaysIfThereIsNoJob) {
  const Outcome outcome = Shell("$hccl status $$");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, testing::HasSubstr("no rank in process"));
  EXPECT_EQ(Shell("$hccl status twelve").status, 2);
}

TEST(Run, ToleratesAsManyLossesAsItIsTold) {
  const auto run = [](const std::string& options, const std::string& script) {
    return Shell("$hccl run " + options + " sh -c '" + script + "'");
  };
  const std::string two_fail = R"(
    [ $HCCL_RANK -lt 2 ] && echo $$ >pid$HCCL_RANK && exit 3
    for file in pid0 pid1; do
      until [ -s $file ] && ! kill -0 $(cat $file) 2>/dev/null; do sleep 0.01; done
    done
    echo went on)";
  const Outcome tolerated = run("-n 3 --tolerate 2", two_fail);
  EXPECT_EQ(tolerated.status, 0);
  EXPECT_THAT(tolerated.output, testing::HasSubstr("went on"));
  EXPECT_EQ(run("-n 3 --tolerate 1", two_fail).status, 3);
  EXPECT_EQ(run("-n 2 --spares 2", two_fail).status, 3);
  EXPECT_EQ(run("-n 2 --tolerate 2", "true").status, 2);
  const Outcome stopped =
      run("-n 2 --tolerate 1", "[ $HCCL_RANK = 1 ] || { kill -STOP $$; echo saved; }");
  EXPECT_EQ(stopped.status, 0);
  EXPECT_THAT(stopped.output, testing::HasSubstr("so it is resumed\nsaved"));
  EXPECT_EQ(run("-n 2 --tolerate 1", "[ $HCCL_RANK = 0 ] && kill -STOP $$; exit 3").status, 3);
  EXPECT_EQ(run("-n 1 --spares 1", "echo $HCCL_NRANKS $HCCL_SPARES").output, "2 1\n2 1\n");
}

}  // namespace
}  // namespace hccl
