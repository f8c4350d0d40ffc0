// A process that these tests expect to be ended sleeps, and then prints "survived".
#include <gmock/gmock.h>
#include <pty.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/match.h"
#include "cli/shell.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;

TEST(Run, GivesEachRankItsEnvironment) {
  EXPECT_EQ(Shell(R"(HCCL_COMM_ID=stale:1 HCCL_RANK=9 HCCL_SOCKET_IFNAME=eth $hccl run -n 3 sh -c \
    'echo $HCCL_RANK $HCCL_NRANKS $HCCL_LOCAL_RANK $HCCL_LOCAL_NRANKS $HCCL_SOCKET_IFNAME \
          ${HCCL_COMM_ID-unset}' |
    sort)")
                .output,
            "0 3 0 3 lo unset\n1 3 1 3 lo unset\n2 3 2 3 lo unset\n");
}

TEST(Run, EachJobHasOneFreshToken) {
  EXPECT_THAT(Shell(R"(export HCCL_TOKEN=old
    for job in 1 2; do $hccl run -n 2 printenv HCCL_TOKEN; done | uniq -c)")
                  .output,
              MatchesRegex("( *2 [0-9a-f]{32}\n){2}"));
}

TEST(Run, PassesArgumentsUntouched) {
  for (const char* options : {"-n 1", "-n1 --", "--ranks=1 --bind ' None'"}) {
    const Outcome outcome = Shell(absl::StrFormat(
        R"($hccl run %s printf '<%%s>' -n 2 --help -- '' 'a b' '[a,b]' info)", options));
    EXPECT_EQ(outcome.output, "<-n><2><--help><--><><a b><[a,b]><info>");
    EXPECT_EQ(outcome.status, 0);
  }
}

TEST(Run, LooksInPathAndThenBesideItself) {
  EXPECT_THAT(Shell("PATH=/nowhere $hccl run -n 1 hccl --version").output,
              MatchesRegex("hccl 0.*"));
  EXPECT_EQ(Shell(R"(echo 'echo mine' >hccl; chmod +x hccl; PATH=$PWD $hccl run -n 1 hccl)").output,
            "mine\n");
}

TEST(Run, OnlyRankZeroReadsInput) {
  EXPECT_EQ(Shell(R"sh(echo hello | $hccl run -n 2 sh -c '
    while [ $HCCL_RANK = 0 ] && [ ! -e done ]; do sleep 0.01; done
    echo "$HCCL_RANK:$(cat)"; touch done')sh")
                .output,
            "1:\n0:hello\n");
}

TEST(Run, ReportsAProgramThatCannotStart) {
  Outcome outcome = Shell("$hccl run -n 2 no-such-program");
  EXPECT_EQ(outcome.status, 127);
  EXPECT_THAT(outcome.output, HasSubstr("cannot find \"no-such-program\""));
  outcome = Shell("touch data; $hccl run -n 2 ./data");
  EXPECT_EQ(outcome.status, 126);
  EXPECT_THAT(outcome.output, HasSubstr("./data: Permission denied"));
}

TEST(Run, FirstFailureEndsAllAfterAGrace) {
  const Outcome outcome = Shell(R"($hccl run -n 3 sh -c 'case $HCCL_RANK in
    0) until [ -s pid ]; do sleep 0.01; done
       while kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done; echo my peer died; exit 3;;
    1) echo $$ >pid; exit 7;;
    2) (sleep 60; echo survived) & wait;;
  esac')");
  EXPECT_EQ(outcome.status, 7);
  EXPECT_THAT(outcome.output, AllOf(HasSubstr("rank 1 (pid"), HasSubstr("exited with status 7"),
                                    HasSubstr("my peer died"), Not(HasSubstr("rank 0")),
                                    Not(HasSubstr("survived"))));
}

TEST(Run, KillsRanksThatIgnoreTermination) {
  const Outcome outcome = Shell(R"(trap '' TERM; $hccl run -n 2 sh -c '
    [ $HCCL_RANK = 0 ] && kill -KILL $$; sleep 60; echo survived')");
  EXPECT_EQ(outcome.status, 128 + SIGKILL);
  EXPECT_THAT(outcome.output, AllOf(HasSubstr("rank 0 (pid"), HasSubstr("killed by signal 9"),
                                    Not(HasSubstr("survived"))));
}

TEST(Run, LeavesNoOrphansWhenItIsStopped) {
  for (const int signal : {SIGTERM, SIGINT, SIGKILL}) {
    const Outcome outcome = Shell(absl::StrFormat(R"(
      $hccl run -n 2 sh -c 'setsid sh -c "touch up$HCCL_RANK; sleep 60; echo survived" & wait' &
      until [ -e up0 ] && [ -e up1 ]; do sleep 0.01; done
      kill -%d $!; wait $!)",
                                                  signal));
    EXPECT_EQ(outcome.status, 128 + signal);
    EXPECT_THAT(outcome.output, AllOf(HasSubstr("stopped by signal"), Not(HasSubstr("survived"))));
  }
}

TEST(Run, ReadsFromATerminalAndStopsOnControlC) {
  int terminal = -1;
  const pid_t pid = forkpty(&terminal, nullptr, nullptr, nullptr);
  ASSERT_GE(pid, 0);
  if (pid == 0) {
    std::signal(SIGINT, SIG_DFL);
    execl(HCCL_COMMAND, "hccl", "run", "-n", "2", "sh", "-c",
          "read -r word && echo got $word; sleep 60; echo survived", nullptr);
    _exit(1);
  }
  std::string output;
  const auto read_until = [&](const char* text) {
    for (char c = 0; !absl::StrContains(output, text) && read(terminal, &c, 1) == 1;) output += c;
  };
  ASSERT_EQ(write(terminal, "word\n", 5), 5);
  read_until("got word");
  ASSERT_EQ(write(terminal, "\3", 1), 1);
  read_until("survived");
  int status = 0;
  waitpid(pid, &status, 0);
  close(terminal);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGINT) << status;
  EXPECT_THAT(output, AllOf(HasSubstr("got word"), HasSubstr("stopped by signal 2"),
                            Not(HasSubstr("survived"))));
}

// What `nproc` says in each rank.
std::string CpuCounts(const std::string& prefix, const std::string& options) {
  return Shell(
             absl::StrFormat("unset OMP_NUM_THREADS OMP_THREAD_LIMIT; %s $hccl run %s nproc | uniq",
                             prefix, options))
      .output;
}

TEST(Run, BindsOnlyWhenThereAreEnoughCores) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  const int cpus = CPU_COUNT(&mask);
  const std::string all = absl::StrFormat("%d\n", cpus);
  EXPECT_EQ(CpuCounts("", "-n 1"), all);
  EXPECT_EQ(CpuCounts("", "-n 2 --bind none"), all);
  EXPECT_EQ(CpuCounts("", absl::StrFormat("-n %d", cpus + 1)), all);
  EXPECT_EQ(CpuCounts(absl::StrFormat("taskset -c %d", sched_getcpu()), "-n 2 --bind core"), "1\n");
}

TEST(Run, GivesRanksDifferentCores) {
  const std::string distinct_masks = " grep Cpus_allowed: /proc/self/status | sort -u | wc -l";
  if (Shell(R"(for cpu in $(seq 0 $(($(nproc --all) - 1))); do taskset -c $cpu true 2>/dev/null &&
      cat /sys/devices/system/cpu/cpu$cpu/topology/thread_siblings; done | sort -u | wc -l)")
              .output == "1\n" ||
      CpuCounts("", "-n 1") == "1\n") {
    GTEST_SKIP() << "this process has only one core";
  }
  EXPECT_EQ(Shell("$hccl run -n 2" + distinct_masks).output, "2\n");
  EXPECT_EQ(Shell("$hccl run -n 2 --bind core" + distinct_masks).output, "2\n");
}

}  // namespace
}  // namespace hccl
