// Traces, records and logs that cannot be written never stop a job.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/str_split.h"
#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

void LoseARankAndRecover(Rank& me) {
  setenv("HCCL_DEBUG", "warn", 1);
  me.JoinAndSum();
  if (me.rank == 1) me.Die();
  EXPECT_EQ(me.Sum(), hcclRemoteError);
  me.Recover();
  EXPECT_TRUE(Ok(me.Sum()));
  me.Leave();
}

void ExpectOneWarningEach(Rank& me, const std::string& folder) {
  setenv("HCCL_TRACE", folder.c_str(), 1);
  setenv("HCCL_RECORDER", folder.c_str(), 1);
  int ends[2];
  ASSERT_EQ(pipe2(ends, O_NONBLOCK), 0);
  const int original = dup(STDERR_FILENO);
  dup2(ends[1], STDERR_FILENO);
  LoseARankAndRecover(me);
  dup2(original, STDERR_FILENO);
  std::string log(1 << 16, '\0');
  log.resize(std::max<ssize_t>(read(ends[0], log.data(), log.size()), 0));
  const std::vector<std::string> lines = absl::StrSplit(log, '\n');
  EXPECT_THAT(lines, testing::Contains(testing::HasSubstr("tracing stops")).Times(1));
  EXPECT_THAT(lines, testing::Contains(testing::HasSubstr("without its flight recorder")).Times(1));
}

TEST(Diagnostics, OnAFullDiskStopWithOneWarning) {
  if (!SmallDisk::IsPossible()) GTEST_SKIP() << "this user may not make mount namespaces";
  Jobs().Start({1}, [](Rank& /*maker*/) {
    const SmallDisk disk;
    disk.Fill();
    Jobs().Start({3}, [&](Rank& me) { ExpectOneWarningEach(me, disk.path()); });
    EXPECT_TRUE(Shell("test \"$(ls " + disk.path() + ")\" = ballast"));
  });
}

TEST(Diagnostics, InAFolderThatCannotBeMadeStopWithOneWarning) {
  Jobs().Start({3}, [](Rank& me) { ExpectOneWarningEach(me, "/dev/null/folder"); });
}

TEST(Diagnostics, ToAPipeThatIsClosedOrFullAreDropped) {
  Jobs jobs;
  for (const bool closed : {false, true}) {
    jobs.Start({3}, [&](Rank& me) {
      std::signal(SIGPIPE, SIG_DFL);
      int ends[2];
      ASSERT_EQ(pipe(ends), 0);
      const std::string ballast(fcntl(ends[1], F_GETPIPE_SZ), 'x');
      ASSERT_EQ(write(ends[1], ballast.data(), ballast.size()), std::ssize(ballast));
      if (closed) close(ends[0]);
      dup2(ends[1], STDERR_FILENO);
      // Its warning comes on the application's thread, which takes signals.
      setenv("HCCL_TRACE", "/dev/null/folder", 1);
      LoseARankAndRecover(me);
    });
  }
}

}  // namespace
}  // namespace hccl::failure
